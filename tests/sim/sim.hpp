// What a test can ask of the simulated device, beyond the CUDA and NCCL calls that it stands in for.
//
// GRADSYNC_SIM_SEED chooses how late work runs, and in which order. Timing has a say too, so a seed makes a schedule
// likely and not certain.
#pragma once

#include <atomic>
#include <cstdint>

namespace gradsync::sim {

inline constexpr int kDevices = 8;
inline constexpr unsigned kNarrowGrid = 2;

/// What has happened on one device of this process so far.
struct Counts {
  /// Calls of cudaSetDevice, the first of which would create a context.
  std::uint64_t selections = 0;
  /// Of device or pinned memory.
  std::uint64_t allocations = 0;
  /// Calls that wait for the whole device: cudaDeviceSynchronize, freeing, and launching a kernel not yet loaded.
  std::uint64_t synchronisations = 0;
  std::uint64_t kernel_launches = 0;
  /// Of those that were wider than `kNarrowGrid` blocks.
  std::uint64_t wide_launches = 0;
  /// Calls of cudaMemcpyAsync.
  std::uint64_t copies = 0;
  std::uint64_t events_created = 0;
  std::uint64_t event_records = 0;
  std::uint64_t event_waits = 0;
  /// NCCL's kernels. In the model, each group of calls is one.
  std::uint64_t nccl_launches = 0;
  std::uint64_t nccl_calls = 0;
  /// Of those that were made on a stream of ordinary priority, and of those with ncclAvg.
  std::uint64_t nccl_calls_without_priority = 0;
  std::uint64_t nccl_averages = 0;
  /// Registered, and not yet deregistered.
  std::uint64_t windows = 0;
  /// The sum of `maxCTAs` over the communicators that were given one.
  std::uint64_t ctas_allowed = 0;
  /// Of device or pinned memory, not yet freed.
  std::uint64_t live_allocations = 0;
  /// How often NCCL answered ncclInProgress.
  std::uint64_t in_progress = 0;
  /// Not yet destroyed or aborted.
  std::uint64_t live_communicators = 0;
  /// All that were ever made.
  std::uint64_t communicators = 0;
  /// NCCL connects at the first use of each kind of collective, with ncclAvg or without, in each of three size classes,
  /// and at the first send to each peer and the first receive from it. That blocks until the other ranks do the same.
  /// With the real library, this counts the groups that connected anything.
  std::uint64_t connections = 0;
  /// Of those that a launch made on a thread of the caller's, and not on one named "gradsync-*".
  std::uint64_t inline_connections = 0;
  /// Groups of NCCL calls that a thread named "gradsync-*" launched.
  std::uint64_t nccl_launches_off_thread = 0;
  /// From cudaMalloc and ncclMemAlloc, and not yet freed.
  std::uint64_t device_bytes = 0;
  std::uint64_t peak_device_bytes = 0;
  /// What NCCL holds for itself.
  std::uint64_t nccl_device_bytes = 0;
  std::uint64_t peak_nccl_device_bytes = 0;
  std::uint64_t host_functions = 0;
  /// Calls of cuStreamWriteValue32.
  std::uint64_t stream_writes = 0;
};

Counts counts(int device);

/// Whether NVIDIA's library is linked, and not the model of it. It ignores `nccl_version`, `symmetric_memory` and
/// `reject_shared_gpus`.
bool real_nccl();

/// What ncclGetVersion answers. It starts as the first release whose symmetric kernels can be aborted. Calling a
/// function that this version lacks is a misuse.
inline std::atomic<int> nccl_version = 22907;
/// Without it, ncclCommWindowRegister registers nothing and gives a null window.
inline std::atomic<bool> symmetric_memory = true;
/// What the device answers for CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED.
inline std::atomic<bool> multicast = true;
/// Whether NCCL rejects a communicator with two ranks on one device of one host, as the real one does.
inline std::atomic<bool> reject_shared_gpus = false;
/// A call that finds so many tasks on its stream blocks, and so do other threads' CUDA calls on that device meanwhile.
inline std::atomic<int> launch_queue_depth = 1024;
/// Whether a device's host functions run one at a time, so that one which blocks holds up those of other streams.
inline std::atomic<bool> serial_host_functions = true;

enum class Fault : std::uint8_t {
  none,
  /// The call returns an error.
  rejection,
  /// The call succeeds and nothing comes of it, until the communicator reports an error.
  async_error,
  /// The call succeeds and nothing ever comes of it.
  silence,
};

/// Lets `healthy_calls` more of the NCCL calls on `device` that involve other ranks go well (creating, splitting and
/// finalising a communicator, and each group of operations), and strikes the next one.
void inject(int device, Fault fault, int healthy_calls = 0);

}  // namespace gradsync::sim
