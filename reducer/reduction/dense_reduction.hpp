#pragma once

#include "reducer/reduction/bucket_reduction.hpp"

namespace gradsync::detail {

/// Reduces each bucket by one allreduce of its homes or, with `sharded`, by one reduce-scatter.
std::unique_ptr<BucketReduction> make_dense_reduction(Backend& backend, const GradientStore& store,
                                                      const ReducerOptions& options);

}  // namespace gradsync::detail
