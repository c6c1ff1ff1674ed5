// The events of a PyTorch profile that the import needs, each reduced to a few numbers.
#pragma once

#include <compare>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <gradsync/buffer.hpp>

namespace gradsync::cli {

struct Tensor {
  std::vector<std::int64_t> shape;
  DType dtype = DType::f32;
  /// This is empty unless the profile labels its gradients.
  std::string name{};

  auto operator<=>(const Tensor&) const = default;
};

/// Gives each distinct shape, dtype and name (a "kind") an id, shared by all the files of an import.
using TensorKinds = std::map<Tensor, std::uint32_t>;

/// Times are microseconds. An execution trace has none, so its nodes' ids stand in for them.
struct Events {
  struct Span {
    double begin = 0;
    double end = 0;
    std::uint32_t thread = 0;
    /// For a hook or a detach, its tensor's id in `TensorKinds`.
    std::uint32_t kind = 0;
  };
  /// A range called "gradient of NAME", which follows that parameter's hook.
  struct Label {
    Span span{};
    std::string name{};
  };
  struct Step {
    double begin = 0;
    double end = 0;
    std::int64_t number = 0;
  };
  struct Launch {
    double at = 0;
    float duration = 0;
    /// The low 32 bits of the id that links a launch call to its GPU work.
    std::uint32_t correlation = 0;
    std::uint32_t thread = 0;
  };
  enum class Collective : std::uint8_t { other, broadcast, allreduce, reduce_scatter };
  /// A kernel or a copy.
  struct DeviceWork {
    double begin = 0;
    double end = 0;
    std::uint32_t correlation = 0;
    std::uint32_t stream = 0;
  };
  struct NcclKernel {
    DeviceWork work{};
    Collective collective = Collective::other;
    /// False if the collective is only a guess from the kernel's name.
    bool is_labelled = false;
  };
  /// PyTorch's annotation around its call of NCCL.
  struct NcclCall {
    Span span{};
    Collective collective = Collective::other;
  };
  struct Checkpoint {
    Span span{};
    /// Autograd's sequence number, which the checkpoint's forward event has too.
    std::optional<std::int64_t> sequence{};
  };
  struct Allreduce {
    double at = 0;
    double elements = 0;
    /// Whether the elements are integers, as in DDP's map of used parameters.
    bool is_map = false;
  };

  /// False for JSON of any other kind.
  bool is_profile = false;
  bool is_execution_trace = false;
  bool is_fsdp = false;
  std::optional<int> rank{};
  std::optional<int> world_size{};

  std::deque<Span> hooks{};
  std::deque<Label> labels{};
  std::size_t hooks_without_shape = 0;
  /// Autograd's `evaluate_function` events.
  std::deque<Span> nodes{};
  std::deque<Step> steps{};
  std::deque<double> optimizer_ends{};
  /// Times at which a new pass may begin: DDP's forward, and the `ones_like` with which `backward()` starts.
  std::deque<double> pass_marks{};
  std::deque<Allreduce> allreduces{};
  std::deque<NcclCall> nccl_calls{};
  std::deque<NcclKernel> nccl_kernels{};
  /// Where a rank waits for the others. These are gloo's operations, until the `DeviceClock` adds NCCL's kernels.
  std::deque<Span> broadcast_waits{};
  std::deque<double> allreduce_ends{};
  /// The backward passes of reentrant checkpoints, and the tensors that are detached anywhere.
  std::deque<Checkpoint> checkpoints{};
  std::deque<Span> detached{};
  /// The number of floating-point inputs of each checkpoint, by sequence number.
  std::map<std::int64_t, std::size_t> checkpoint_inputs{};
  std::deque<Launch> launches{};
  /// Kernels and copies other than NCCL's.
  std::deque<DeviceWork> device_work{};
};

/// Streams a Kineto profile or an execution trace, gzipped or not. `progress` gets the share of the file that has been
/// read. Throws `BadInput`.
Events read_events(const std::string& path, TensorKinds& kinds, const std::function<void(double)>& progress);

/// Whether a regular file starts like a profile, even if it is corrupted further on. Reads only that start.
bool begins_as_profile(const std::string& path);

}  // namespace gradsync::cli
