#pragma once

#include <algorithm>
#include <optional>
#include <string>

#include <gradsync/reducer.hpp>

namespace gradsync::cli {

/// The flags that choose the buckets.
struct BucketOptions {
  std::optional<std::size_t> limit_bytes;
  bool as_ddp = false;
  std::string plan;

  /// Sets all but the plan, which is a file to read.
  void apply_to(ReducerOptions& options) const {
    options.bucket_bytes = limit_bytes.value_or(options.bucket_bytes);
    options.first_bucket_bytes = std::min(options.first_bucket_bytes, options.bucket_bytes);
    options.small_last_bucket = !as_ddp;
  }
};

}  // namespace gradsync::cli
