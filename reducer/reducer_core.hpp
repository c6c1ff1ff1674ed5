#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "reducer/bucket_allreduce.hpp"
#include "reducer/bucket_queue.hpp"
#include "reducer/used_map.hpp"

namespace gradsync::detail {

/// The course of a Reducer's passes. The public handles lock `mutex` around every call.
class ReducerCore {
 public:
  ReducerCore(Backend& parent, std::vector<Parameter> parameters, ReducerOptions options);
  ~ReducerCore();
  ReducerCore(const ReducerCore&) = delete;
  ReducerCore& operator=(const ReducerCore&) = delete;

  // For `Reducer`.
  [[nodiscard]] Gradient gradient(ParameterId id) const;
  void zero_gradients(const StreamOptions& options);
  void begin(const PassOptions& options);
  void mark_ready(ParameterId id, const HookOptions& options);
  void mark_unused(ParameterId id);
  void finish(const StreamOptions& options);
  void cancel();
  const Plan& plan();

  // For `Step`.
  /// Changes whenever the last pass's outcome stops being valid.
  [[nodiscard]] std::uint64_t pass_number() const { return pass_number_; }
  [[nodiscard]] bool reduced() const { return pass_.sync; }
  bool used(ParameterId id);
  [[nodiscard]] Gradient result(ParameterId id) const;
  void synchronize();
  [[nodiscard]] std::size_t collectives() const { return pass_.collectives; }
  std::vector<BucketTiming> timings();

  std::mutex mutex;

 private:
  enum class Phase : std::uint8_t { between_windows, between_passes, in_pass };
  enum class Replan : std::uint8_t { after_first_step, order_on_its_way, never };

  struct Pass {
    bool sync = false;
    Stream stream{};
    Clock::time_point began{};
    /// The last operation submitted.
    Ticket ticket = 0;
    /// The group's count at `begin`, and from `finish` on the difference.
    std::uint64_t collectives = 0;
  };

  struct Stamps {
    std::size_t size_bytes = 0;
    Clock::time_point ready{};
    Clock::time_point launched{};
    std::shared_ptr<Timing> timing{};
  };

  [[nodiscard]] const Context& context() const { return backend_->context(); }
  void check_group(bool ask_others) const;
  void require_pass(const char* call) const;
  void fail(std::string_view cause) const;

  void adopt(Plan plan);
  void share_order();
  void adopt_shared_order();

  void fail_firing(ParameterId id, Window::Firing firing) const;
  void settle(ParameterId id);
  void launch_full_buckets();
  void check_nothing_missing() const;
  void reduce_the_rest();

  Model model_;
  ReducerOptions options_;
  std::shared_ptr<Backend> backend_;
  // Copied out of the context, to save each hook some cache misses.
  Failure& failure_ = *context().failure;
  bool on_device_ = !context().device.is_host();
  /// For what ranks tell each other once: at construction, and for replanning.
  HostExchange exchange_;
  Gradients gradients_;
  std::optional<UsedMap> used_map_;

  Window window_;
  BucketQueue queue_;
  std::vector<BucketAllreduce> buckets_;
  Replan replan_;

  Phase phase_ = Phase::between_windows;
  Pass pass_;
  std::vector<Stamps> stamps_;
  std::uint64_t pass_number_ = 0;
  /// How many windows have been reduced.
  std::int64_t step_ = 0;
};

}  // namespace gradsync::detail
