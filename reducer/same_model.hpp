#pragma once

#include "comm/host_exchange.hpp"
#include "reducer/model.hpp"

namespace gradsync::detail {

/// The comparison that ranks make when they construct a Reducer, before anything that depends on their being alike.
class SameModel {
 public:
  /// Collective. Fails the group on all ranks with the first difference in version, options, parameters or plan.
  SameModel(Backend& backend, const Model& model, const ReducerOptions& options);

 private:
  /// Kept, because releasing device memory waits for the whole device.
  HostExchange digests_;
};

}  // namespace gradsync::detail
