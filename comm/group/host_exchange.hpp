#pragma once

#include <memory>
#include <span>

#include "comm/group/backend.hpp"

namespace gradsync::detail {

/// A small host array that any backend can allreduce, through the device if need be. The backend must outlive it.
class HostExchange {
 public:
  /// Collective. With `Memory::mapped`, kernels can read the `result` on every backend.
  HostExchange(Backend& backend, std::size_t count, DType dtype, Memory memory = Memory::control)
      : backend_(&backend),
        host_(backend.allocate(count * size_of(dtype), memory)),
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

  /// Waits for the last reduction, so the values may be both read and written.
  template <class T>
  std::span<T> values() {
    backend_->synchronize(ticket_);
    return {static_cast<T*>(host_.get()), count_};
  }

  /// Starts an in-place allreduce of the values, and does not wait for it.
  Ticket reduce(Label label, const Arithmetic& arithmetic = {ReduceOp::max}) {
    std::get<op::Allreduce>(operation_.body).arithmetic = arithmetic;
    operation_.label = label;
    ticket_ = backend_->submit(operation_);
    return ticket_;
  }

  /// Returns the address at which later operations can read the result, without the host waiting for it.
  [[nodiscard]] const void* result() const { return (device_ ? device_ : host_).get(); }

 private:
  Backend* backend_;
  std::shared_ptr<void> host_;
  std::shared_ptr<void> device_;
  std::size_t count_;
  Operation operation_;
  Ticket ticket_ = 0;
};

}  // namespace gradsync::detail
