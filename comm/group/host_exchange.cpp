#include "comm/group/host_exchange.hpp"

namespace gradsync::detail {

HostExchange::HostExchange(Backend& backend, std::size_t count, DType dtype)
    : backend_(&backend),
      host_(backend.allocate(count * size_of(dtype), Memory::control)),
      count_(count),
      operation_{.body = op::Allreduce{{dtype, {{host_.get(), count, dtype}}}}} {
  if (backend.capabilities().reduces_host_memory) return;
  device_ = backend.allocate(count * size_of(dtype), Memory::group);
  operation_.device = backend.context().device;
  operation_.body = op::Allreduce{
      {.dtype = dtype,
       .buffers = {{device_.get(), count, dtype, operation_.device}},
       .copies = {.loads = {{host_.get(), device_.get(), count}}, .stores = {{device_.get(), host_.get(), count}}}}};
}

Ticket HostExchange::reduce(Label label, const Arithmetic& arithmetic) {
  std::get<op::Allreduce>(operation_.body).arithmetic = arithmetic;
  operation_.label = label;
  ticket_ = backend_->submit(operation_);
  return ticket_;
}

}  // namespace gradsync::detail
