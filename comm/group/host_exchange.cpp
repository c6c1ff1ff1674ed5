#include "comm/group/host_exchange.hpp"

namespace gradsync::detail {

HostExchange::HostExchange(Backend& backend, std::size_t count, DType dtype)
    : backend_(&backend),
      host_(backend.allocate(count * size_of(dtype), Backend::Memory::control)),
      operation_{.kind = Kind::allreduce,
                 .dtype = dtype,
                 .outputs = {{host_.get(), count, dtype}},
                 .arithmetic = {ReduceOp::max}} {
  if (backend.reduces_host_memory()) return;
  device_ = backend.allocate(count * size_of(dtype), Backend::Memory::group);
  operation_.device = backend.context().device;
  operation_.outputs = {{device_.get(), count, dtype, operation_.device}};
  operation_.loads = {{host_.get(), device_.get(), count}};
  operation_.stores = {{device_.get(), host_.get(), count}};
}

Ticket HostExchange::reduce(Label label, const Arithmetic& arithmetic) {
  operation_.arithmetic = arithmetic;
  operation_.label = label;
  ticket_ = backend_->submit(operation_);
  return ticket_;
}

}  // namespace gradsync::detail
