// NCCL's errors, versions and data-moving calls. The library that is loaded may be older than the headers.
#pragma once

#include <nccl.h>

#include <cstddef>
#include <cstdint>
#include <span>

#include <gradsync/buffer.hpp>

#include "comm/nccl/loader.hpp"

namespace gradsync::detail::nccl {

/// Throws `std::runtime_error` unless the call succeeded or is in progress.
void check(ncclResult_t status, const char* call);

/// Returns the version of the loaded NCCL library, as `NCCL_VERSION` encodes it.
int loaded_version();

ncclDataType_t nccl_type(DType dtype);

/// One call that moves data. Its arguments mean what they do in the NCCL function of that name.
struct Call {
  enum class Function : std::uint8_t { all_reduce, reduce_scatter, reduce, all_gather, broadcast, send, recv };

  Function function = Function::all_reduce;
  const void* from = nullptr;
  void* to = nullptr;
  std::size_t count = 0;
  ncclDataType_t type = ncclUint8;
  ncclRedOp_t op = ncclSum;
  /// The root of a collective, or the peer of a send or recv.
  int peer = 0;

  [[nodiscard]] bool is_point_to_point() const { return function == Function::send || function == Function::recv; }
};

/// Hashes what decides which connections NCCL needs for `calls`, as far as can be told from outside: their functions,
/// types and peers, and their counts to within a quarter.
std::uint64_t connection_key(std::span<const Call> calls);

/// Issues `calls` as one NCCL group.
void launch_group(std::span<const Call> calls, ncclComm_t handle, cudaStream_t stream);

/// Whether `connect_group` exists. Releases before 2.22 lack it, but connect for all collectives at start-up.
bool can_connect_ahead();
/// Makes NCCL pick its algorithms for the collectives among `calls` and connect for them, and launches nothing.
void connect_group(std::span<const Call> calls, ncclComm_t handle, cudaStream_t stream);

/// Whether NCCL has the symmetric-window calls below, and can abort kernels that use such a window.
bool has_usable_windows();
void* allocate_for_window(std::size_t size_bytes);
void free_for_window(void* data);
/// `window` is an `ncclWindow_t`. It stays null where the topology has no symmetric memory.
void register_window(ncclComm_t handle, void* data, std::size_t size_bytes, void** window);
void deregister_window(ncclComm_t handle, void* window);

/// Calls ncclGroupEnd even after an exception, since a group left open would defer the thread's later NCCL calls.
class GroupScope {
 public:
  GroupScope() { check(api().ncclGroupStart(), "ncclGroupStart"); }
  ~GroupScope() {
    if (open_) api().ncclGroupEnd();
  }
  GroupScope(const GroupScope&) = delete;
  GroupScope& operator=(const GroupScope&) = delete;

  /// `call` names the group in an error.
  void end(const char* call) {
    open_ = false;
    check(api().ncclGroupEnd(), call);
  }

  void end_without_launching();

 private:
  bool open_ = true;
};

}  // namespace gradsync::detail::nccl
