#pragma once

#include <tuple>

#include <gradsync/reducer.hpp>

#include "comm/base/arithmetic.hpp"

namespace gradsync::detail {

/// Calls `visit(name, value)` for each option that must be the same on all ranks, except for the plan.
///
/// This is the one list of the options. The structured binding stops compiling when `ReducerOptions` gains a member,
/// so that none can be left out of the comparison across ranks by accident.
template <class Visit>
void for_each_shared_option(const ReducerOptions& options, Visit visit) {
  const auto& [storage, find_unused_parameters, send_unused_contents, op, deterministic, overlap, copy_back,
               first_bucket_bytes, bucket_bytes, plan, record_timings, step_agreement, sharded, wire_dtype,
               compute_norm, trace_folder, plan_file] = options;
  // The plan, wherever it came from, is compared bucket by bucket. The other two may differ from rank to rank.
  std::ignore = std::tie(plan, plan_file, record_timings, trace_folder);
  visit("storage", storage);
  visit("find_unused_parameters", find_unused_parameters);
  visit("send_unused_contents", send_unused_contents);
  visit("op", op);
  visit("deterministic", deterministic);
  visit("overlap", overlap);
  visit("copy_back", copy_back);
  visit("bucket_bytes", bucket_bytes);
  visit("first_bucket_bytes", first_bucket_bytes);
  visit("step_agreement", step_agreement);
  visit("sharded", sharded);
  visit("wire_dtype", wire_dtype);
  visit("compute_norm", compute_norm);
}

inline Arithmetic arithmetic_of(const ReducerOptions& options) {
  return {options.op, 1, options.deterministic, options.wire_dtype};
}

}  // namespace gradsync::detail
