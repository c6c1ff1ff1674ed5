// The tests' interface to the simulated device, which replaces the CUDA runtime and NCCL. Through it a test reads
// counters, changes settings and injects faults. The simulator models ordering, blocking and data, but not speed.
//
// GRADSYNC_SIM_SEED chooses how long work is delayed, and in which order it runs. Thread timing also affects that, so a
// seed does not reproduce a schedule exactly.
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
  /// Allocations of device or pinned memory.
  std::uint64_t allocations = 0;
  /// Calls that wait for the whole device: cudaDeviceSynchronize, freeing, and launching a kernel not yet loaded.
  std::uint64_t synchronisations = 0;
  std::uint64_t kernel_launches = 0;
  /// Kernel launches with more than `kNarrowGrid` blocks.
  std::uint64_t wide_launches = 0;
  /// Calls of cudaMemcpyAsync.
  std::uint64_t copies = 0;
  std::uint64_t events_created = 0;
  std::uint64_t event_records = 0;
  std::uint64_t event_waits = 0;
  /// NCCL's kernel launches. In the model, each group of calls launches one kernel.
  std::uint64_t nccl_launches = 0;
  std::uint64_t nccl_calls = 0;
  /// The NCCL calls that were made on a stream of default priority, and those that used ncclAvg.
  std::uint64_t nccl_calls_without_priority = 0;
  std::uint64_t nccl_averages = 0;
  /// Symmetric windows that are currently registered.
  std::uint64_t windows = 0;
  /// The sum of `maxCTAs` over the communicators that were given one.
  std::uint64_t ctas_allowed = 0;
  /// Allocations of device or pinned memory that have not been freed.
  std::uint64_t live_allocations = 0;
  /// How often NCCL returned ncclInProgress.
  std::uint64_t in_progress = 0;
  /// Communicators that have not been destroyed or aborted.
  std::uint64_t live_communicators = 0;
  /// All communicators that were ever created.
  std::uint64_t communicators = 0;
  /// NCCL connects at the first use of each kind of collective, with ncclAvg or without, in each of three size classes,
  /// and at the first send to each peer and the first receive from it. That blocks until the other ranks do the same.
  /// With the real library, this counts the groups that connected anything.
  std::uint64_t connections = 0;
  /// The connections that a launch made on the application's thread, instead of on a thread named "gradsync-*".
  std::uint64_t inline_connections = 0;
  /// Groups of NCCL calls that a thread named "gradsync-*" launched.
  std::uint64_t nccl_launches_off_thread = 0;
  /// Memory from cudaMalloc and ncclMemAlloc that has not been freed.
  std::uint64_t device_bytes = 0;
  std::uint64_t peak_device_bytes = 0;
  /// Device memory that NCCL has allocated for its own use.
  std::uint64_t nccl_device_bytes = 0;
  std::uint64_t peak_nccl_device_bytes = 0;
  std::uint64_t host_functions = 0;
  /// Calls of cuStreamWriteValue32.
  std::uint64_t stream_writes = 0;
};

Counts counts(int device);

/// Whether the program uses NVIDIA's library instead of the model. NVIDIA's library ignores `nccl_version`,
/// `symmetric_memory` and `reject_shared_gpus`.
bool real_nccl();

/// The version that ncclGetVersion returns. The default is the first release whose symmetric kernels can be aborted.
/// Calling a function that this version lacks ends the process.
inline std::atomic<int> nccl_version = 22907;
/// If this is false, ncclCommWindowRegister registers nothing and returns a null window.
inline std::atomic<bool> symmetric_memory = true;
/// The value of CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED.
inline std::atomic<bool> multicast = true;
/// Whether NCCL rejects a communicator with two ranks on one device of one host, as the real one does.
inline std::atomic<bool> reject_shared_gpus = false;
/// A call blocks if its stream already has this many tasks. Meanwhile other threads' CUDA calls on that device block
/// too.
inline std::atomic<int> launch_queue_depth = 1024;
/// Whether a device's host functions run one at a time, so that a blocked one also blocks those of other streams.
inline std::atomic<bool> serial_host_functions = true;

enum class Fault : std::uint8_t {
  none,
  /// The call returns an error.
  rejection,
  /// The call succeeds but its work never completes, and the communicator later reports an error.
  async_error,
  /// The call succeeds but its work never completes, and no error is reported.
  silence,
};

/// Injects `fault` into an NCCL call on `device`, after letting `healthy_calls` calls succeed. Only calls that involve
/// other ranks count: creating, splitting or finalising a communicator, registering a window, and each group of
/// operations.
void inject(int device, Fault fault, int healthy_calls = 0);

}  // namespace gradsync::sim
