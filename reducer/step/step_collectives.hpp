#pragma once

#include <memory>

#include "reducer/step/gradient_norm.hpp"
#include "reducer/step/step_guard.hpp"
#include "reducer/step/step_result.hpp"
#include "reducer/step/used_map.hpp"

namespace gradsync::detail {

/// The small collectives that go with a step's buckets. Each exists only if the options ask for it. They are launched
/// in this order: the agreement's weights, the buckets, the norm, the used map, the agreement's outcome, and the token.
struct StepCollectives {
  /// Collective.
  StepCollectives(Backend& backend, const ParameterTable& table, const GradientStore& store,
                  const ReducerOptions& options)
      : norm(options.compute_norm ? std::make_unique<NormReduction>(backend, options.deterministic) : nullptr),
        guard(backend, store, norm ? norm->buffer() : Allocation()),
        used_map(options.find_unused_parameters && backend.context().size > 1
                     ? std::make_unique<UsedMap>(backend, table.size())
                     : nullptr),
        agreement(options.step_agreement ? std::make_unique<StepAgreement>(backend, options.deterministic) : nullptr) {}

  std::unique_ptr<NormReduction> norm;
  StepGuard guard;
  std::unique_ptr<UsedMap> used_map;
  std::unique_ptr<StepAgreement> agreement;
};

}  // namespace gradsync::detail
