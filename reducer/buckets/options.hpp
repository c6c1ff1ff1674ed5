#pragma once

#include <sstream>
#include <tuple>

#include <gradsync/reducer.hpp>

#include "comm/base/arithmetic.hpp"

namespace gradsync::detail {

/// Calls `visit(name, value)` for every member of `ReducerOptions`. This is the one list of them. It is a structured
/// binding, which stops compiling when the struct gains a member, so none can be left out of the comparison across
/// ranks.
template <class Visit>
void for_each_option(const ReducerOptions& options, Visit visit) {
#define GRADSYNC_BIND(...)                   \
  const auto& [__VA_ARGS__] = options;       \
  const auto values = std::tie(__VA_ARGS__); \
  std::istringstream names(#__VA_ARGS__)
  GRADSYNC_BIND(storage, find_unused_parameters, send_unused_contents, op, deterministic, overlap, copy_back,
                first_bucket_bytes, bucket_bytes, plan, record_timings, step_agreement, sharded, wire_dtype,
                compute_norm, trace_folder, plan_file, shard_rule, bucket_results, comm_hook, small_last_bucket);
#undef GRADSYNC_BIND
  std::string name;
  std::apply([&](const auto&... value) { ((std::getline(names >> std::ws, name, ','), visit(name, value)), ...); },
             values);
}

inline bool quantizes(const ReducerOptions& options) { return options.wire_dtype == DType::i8; }

/// Returns the arithmetic of the buckets that a backend reduces itself, which the 8-bit wire leaves as they are.
inline Arithmetic arithmetic_of(const ReducerOptions& options) {
  return {options.op, 1, options.deterministic, quantizes(options) ? std::nullopt : options.wire_dtype};
}

}  // namespace gradsync::detail
