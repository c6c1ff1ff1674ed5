// What NCCL does on the host: it accepts or rejects a call, allocates, connects and blocks. A program links one of two
// implementations, the model in nccl_model.cpp or NVIDIA's library in real_nccl/. Neither moves any data.
#pragma once

#include <nccl.h>

#include <cstddef>
#include <memory>
#include <vector>

#include "tests/sim/operation.hpp"

namespace gradsync::sim {

/// The host side of one communicator. A call may block, or return ncclInProgress. Either way it is over only when
/// `state` no longer gives ncclInProgress.
class HostSide {
 public:
  struct Child {
    /// Null for a rank that gave no color.
    std::unique_ptr<HostSide> host_side{};
    int rank = 0;
    int size = 0;
  };

  virtual ~HostSide() = default;

  virtual ncclResult_t state() = 0;

  /// As ncclCommInitRankConfig inside a group, which does not block. The same thread then calls `finish_init`, which is
  /// the end of that group.
  virtual void begin_init(int size, const ncclUniqueId& id, int rank, ncclConfig_t* config) = 0;
  virtual ncclResult_t finish_init() = 0;
  /// Removes the operations that NCCL accepts and does not carry out.
  virtual ncclResult_t launch(std::vector<Operation>& operations, cudaStream_t stream) = 0;
  virtual ncclResult_t simulate(const std::vector<Operation>& operations, cudaStream_t stream, ncclSimInfo_t* info) = 0;
  virtual ncclResult_t split(int color, int key, ncclConfig_t* config) = 0;
  /// The result of a split that is over.
  virtual Child take_child() = 0;
  virtual ncclResult_t register_window(void* data, std::size_t size_bytes, ncclWindow_t* window, int flags) = 0;
  virtual ncclResult_t deregister_window(ncclWindow_t window) = 0;
  virtual ncclResult_t finalize() = 0;
  virtual ncclResult_t destroy() = 0;

  /// The only call that may overlap another one. The same thread then calls `finish_abort`.
  virtual void set_abort_flag() = 0;
  virtual void finish_abort() = 0;
};

/// The calls that need no communicator.
namespace library {

/// On the current device.
std::unique_ptr<HostSide> make_host_side();
int version();
const char* error_string(ncclResult_t result);
const char* last_error();
ncclResult_t get_unique_id(ncclUniqueId* id);
ncclResult_t allocate(void** data, std::size_t size_bytes);
ncclResult_t release(void* data);

}  // namespace library

/// From NCCL 2.22 an abort inside a group only sets the flags, and the end of the group frees the communicator.
inline bool abort_has_two_steps() { return library::version() >= NCCL_VERSION(2, 22, 0); }

}  // namespace gradsync::sim
