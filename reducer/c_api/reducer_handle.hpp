#pragma once

#include <atomic>
#include <mutex>
#include <optional>

#include <gradsync/reducer.hpp>

#include "comm/base/reject.hpp"

/// What a C program holds of a `Reducer`.
struct gradsync_reducer {  // NOLINT(readability-identifier-naming): C's name
  gradsync::Reducer reducer;
  gradsync::Device device;
  std::atomic<void*> pass_stream = nullptr;
  std::mutex mutex{};
  std::optional<gradsync::Step> last_step{};

  void save_step(const std::optional<gradsync::Step>& step) {
    const std::lock_guard lock(mutex);
    last_step = step;
  }
  gradsync::Step step() {
    // `skip_flag` is called only because it throws in a forked child, where the mutex might stay locked for ever.
    std::ignore = reducer.skip_flag();
    const std::lock_guard lock(mutex);
    if (!last_step) gradsync::detail::reject("there is no step to ask about; call gradsync_finish first");
    return *last_step;
  }
  [[nodiscard]] gradsync::StreamOptions stream_for(void* stream) const {
    return {gradsync::Stream(stream != nullptr ? stream : pass_stream.load())};
  }
};
