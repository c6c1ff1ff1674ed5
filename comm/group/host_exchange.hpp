#pragma once

#include <memory>
#include <span>

#include "comm/group/backend.hpp"

namespace gradsync::detail {

/// A small host array that is reduced over a group, whichever memory the group works on. It must not outlive the group.
class HostExchange {
 public:
  /// Collective.
  HostExchange(Backend& backend, std::size_t count, DType dtype);

  /// Waits for the last reduction, so the values may be both read and written.
  template <class T>
  std::span<T> values() {
    backend_->synchronize(ticket_);
    return {static_cast<T*>(host_.get()), operation_.outputs[0].count};
  }

  /// Starts replacing each value by its reduction over the ranks.
  Ticket reduce(Label label, const Arithmetic& arithmetic = {ReduceOp::max});

  /// What `reduce` submits. Later operations of the group find the result in its output.
  [[nodiscard]] const Operation& operation() const { return operation_; }

 private:
  Backend* backend_;
  std::shared_ptr<void> host_;
  std::shared_ptr<void> device_;
  Operation operation_;
  Ticket ticket_ = 0;
};

}  // namespace gradsync::detail
