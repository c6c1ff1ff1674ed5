#pragma once

#include "comm/base/label.hpp"

namespace gradsync::detail {

/// Shows a scope in Nsight, as an NVTX range of the domain "gradsync" with the label's index as its payload. Without a
/// profiler it costs a few nanoseconds, and in a build without CUDA nothing.
class ProfilerRange {
 public:
  explicit ProfilerRange(const Label& label);
  ~ProfilerRange();
  ProfilerRange(const ProfilerRange&) = delete;
  ProfilerRange& operator=(const ProfilerRange&) = delete;
};

}  // namespace gradsync::detail
