#pragma once

#include <atomic>

#include "comm/health/failure.hpp"

namespace gradsync::detail {

/// Adds to a group's error that an optimiser may have applied only some buckets of a step.
class PartialStepNotice final : public FailureNotifier {
 public:
  /// Call this before a bucket's results are handed out. It stays in force after the step, because a GPU may still be
  /// in that step, and another rank may have failed in it.
  void arm() { armed_ = true; }

  void publish(const Report& /*report*/) noexcept override {}
  std::optional<Report> poll() override { return std::nullopt; }
  [[nodiscard]] std::string local_consequence() const override {
    return armed_ ? ". Results were taken bucket by bucket, so the last step may be partly applied" : "";
  }

 private:
  std::atomic<bool> armed_ = false;
};

}  // namespace gradsync::detail
