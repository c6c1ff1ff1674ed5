// The interface to what NCCL does on the host, where it accepts or rejects a call, allocates, connects and blocks. A
// program links one of two implementations: the model in nccl_model.cpp, or NVIDIA's library in real_nccl/. Neither
// moves any data, which is the job of `Exchange`.
#pragma once

#include <nccl.h>

#include <cstddef>
#include <memory>
#include <vector>

#include "tests/sim/operation.hpp"

namespace gradsync::sim {

/// The host side of one communicator. A call may block, or return ncclInProgress. In both cases it has finished only
/// when `state` no longer returns ncclInProgress.
class HostSide {
 public:
  struct Child {
    /// Null for a rank that passed NCCL_SPLIT_NOCOLOR.
    std::unique_ptr<HostSide> host_side{};
    int rank = 0;
    int size = 0;
  };

  virtual ~HostSide() = default;

  virtual ncclResult_t state() = 0;

  /// Acts like ncclCommInitRankConfig inside an NCCL group, and does not block. The same thread must then call
  /// `finish_init`, which acts like ncclGroupEnd.
  virtual void begin_init(int size, const ncclUniqueId& id, int rank, ncclConfig_t* config) = 0;
  virtual ncclResult_t finish_init() = 0;
  /// Does the host's part of a launch, and removes from `operations` any that NCCL accepts but does not execute.
  virtual ncclResult_t launch(std::vector<Operation>& operations, cudaStream_t stream) = 0;
  virtual ncclResult_t simulate(const std::vector<Operation>& operations, cudaStream_t stream, ncclSimInfo_t* info) = 0;
  virtual ncclResult_t split(int color, int key, ncclConfig_t* config) = 0;
  /// Returns the result of a split that has finished.
  virtual Child take_child() = 0;
  virtual ncclResult_t register_window(void* data, std::size_t size_bytes, ncclWindow_t* window, int flags) = 0;
  virtual ncclResult_t deregister_window(ncclWindow_t window) = 0;
  virtual ncclResult_t finalize() = 0;
  virtual ncclResult_t destroy() = 0;

  /// This is the only call that may overlap another one. The same thread must then call `finish_abort`.
  virtual void set_abort_flag() = 0;
  virtual void finish_abort() = 0;
};

/// The calls that need no communicator.
namespace library {

/// Creates a host side on the current device.
std::unique_ptr<HostSide> make_host_side();
int version();
const char* error_string(ncclResult_t result);
const char* last_error();
ncclResult_t get_unique_id(ncclUniqueId* id);
ncclResult_t allocate(void** data, std::size_t size_bytes);
ncclResult_t release(void* data);

}  // namespace library

/// Since NCCL 2.22, ncclCommAbort inside a group only sets the abort flags, and ncclGroupEnd frees the communicator.
inline bool abort_has_two_steps() { return library::version() >= NCCL_VERSION(2, 22, 0); }

}  // namespace gradsync::sim
