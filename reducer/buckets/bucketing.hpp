#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "reducer/buckets/parameter_table.hpp"

namespace gradsync::detail {

struct BucketLimits {
  std::size_t first_bytes = 0;
  std::size_t later_bytes = 0;
  bool small_last = false;

  static BucketLimits of(const ReducerOptions& options) {
    return {options.first_bucket_bytes, options.bucket_bytes, options.small_last_bucket && options.overlap};
  }
};

/// Returns `seen`, then the other parameters in reverse registration order, the best guess at backward's order.
std::vector<ParameterId> complete_order(std::span<const ParameterId> seen, std::size_t parameter_count);

/// Groups gradients that become ready in `order`. Each type fills buckets of its own, and a bucket closes with the
/// gradient that takes it to its limit. Buckets are listed in the order in which their last gradients come. With
/// `small_last`, the end of each type's last bucket may become one of its own.
Plan make_plan(const ParameterTable& table, std::span<const ParameterId> order, BucketLimits limits);

/// Rejects a plan unless it has each parameter exactly once, and no bucket is empty or mixes types.
void check_plan(const Plan& plan, const ParameterTable& table);

/// Reads `options.plan_file`, if it is set, into `options.plan`, and validates the plan.
void load_plan(ReducerOptions& options, const ParameterTable& table);

}  // namespace gradsync::detail
