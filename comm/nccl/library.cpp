#include "comm/nccl/library.hpp"

#include <array>
#include <bit>
#include <stdexcept>

#include "comm/base/buffer.hpp"
#include "comm/base/hash.hpp"
#include "comm/health/failure.hpp"

namespace gradsync::detail::nccl {
namespace {

void make_call(const Call& call, ncclComm_t handle, cudaStream_t stream) {
  const auto& [function, from, to, count, type, op, peer] = call;
  switch (function) {
    case Call::Function::all_reduce:
      return check(api().ncclAllReduce(from, to, count, type, op, handle, stream), "ncclAllReduce");
    case Call::Function::reduce_scatter:
      return check(api().ncclReduceScatter(from, to, count, type, op, handle, stream), "ncclReduceScatter");
    case Call::Function::reduce:
      return check(api().ncclReduce(from, to, count, type, op, peer, handle, stream), "ncclReduce");
    case Call::Function::all_gather:
      return check(api().ncclAllGather(from, to, count, type, handle, stream), "ncclAllGather");
    case Call::Function::broadcast:
      return check(api().ncclBroadcast(from, to, count, type, peer, handle, stream), "ncclBroadcast");
    case Call::Function::send: return check(api().ncclSend(from, count, type, peer, handle, stream), "ncclSend");
    case Call::Function::recv: return check(api().ncclRecv(to, count, type, peer, handle, stream), "ncclRecv");
  }
}

}  // namespace

void check(ncclResult_t status, const char* call) {
  if (status == ncclSuccess || status == ncclInProgress) return;
  std::string message = fmt::format("{}: {}", call, api().ncclGetErrorString(status));
  // The status alone says little. The warning has the cause, but it is one for the whole process and may be an old one.
  if (const std::string_view warning = api().ncclGetLastError(nullptr); !warning.empty())
    message += fmt::format("; NCCL's last warning was: {}", warning);
  // NCCL reports a socket that the peer has closed as either of these errors.
  if (status == ncclRemoteError || status == ncclSystemError) throw PeerError(message);
  throw std::runtime_error(message);
}

int loaded_version() {
  int version = 0;
  api().ncclGetVersion(&version);
  return version;
}

ncclDataType_t nccl_type(DType dtype) {
  static constexpr std::array kTypes{ncclFloat64, ncclFloat32, ncclFloat16, ncclBfloat16,
                                     ncclInt64,   ncclInt32,   ncclUint8,   ncclInt8};
  return kTypes.at(static_cast<std::size_t>(dtype));
}

std::uint64_t connection_key(std::span<const Call> calls) {
  std::uint64_t key = 0;
  for (const Call& call : calls) {
    const int dropped_bits = std::max(static_cast<int>(std::bit_width(call.count)) - 3, 0);
    key = mix(key, call.function, call.type, call.op, call.peer, call.count >> dropped_bits, dropped_bits);
  }
  return key;
}

void launch_group(std::span<const Call> calls, ncclComm_t handle, cudaStream_t stream) {
  if (calls.size() == 1) return make_call(calls[0], handle, stream);
  GroupScope group;
  for (const Call& call : calls) make_call(call, handle, stream);
  group.end("ncclGroupEnd");
}

void connect_group(std::span<const Call> calls, ncclComm_t handle, cudaStream_t stream) {
  GroupScope group;
  for (const Call& call : calls) {
    // NCCL would note the peer of a send or recv as connected, and then never connect it.
    if (!call.is_point_to_point()) make_call(call, handle, stream);
  }
  group.end_without_launching();
}

#if GRADSYNC_NCCL_CAN_SIMULATE

bool can_connect_ahead() { return loaded_version() >= NCCL_VERSION(2, 22, 3) && api().ncclGroupSimulateEnd != nullptr; }

void GroupScope::end_without_launching() {
  open_ = false;
  ncclSimInfo_t estimate = NCCL_SIM_INFO_INITIALIZER;
  check(api().ncclGroupSimulateEnd(&estimate), "ncclGroupSimulateEnd");
}

#else

bool can_connect_ahead() { return false; }
void GroupScope::end_without_launching() { throw std::logic_error("built without ncclGroupSimulateEnd"); }

#endif
#if GRADSYNC_NCCL_HAS_WINDOWS

// Before 2.29.7 the kernels for symmetric windows ignore an abort, so a lost rank would hang the device for good.
bool has_usable_windows() {
  return loaded_version() >= NCCL_VERSION(2, 29, 7) && api().ncclCommWindowRegister != nullptr;
}

void* allocate_for_window(std::size_t size_bytes) {
  void* data = nullptr;
  check(api().ncclMemAlloc(&data, round_up(size_bytes, NCCL_WIN_REQUIRED_ALIGNMENT)),
        fmt::format("ncclMemAlloc of {} bytes", size_bytes).c_str());
  return data;
}

void free_for_window(void* data) { api().ncclMemFree(data); }

void register_window(ncclComm_t handle, void* data, std::size_t size_bytes, void** window) {
  check(api().ncclCommWindowRegister(handle, data, round_up(size_bytes, NCCL_WIN_REQUIRED_ALIGNMENT),
                                     reinterpret_cast<ncclWindow_t*>(window), NCCL_WIN_COLL_SYMMETRIC),
        "ncclCommWindowRegister");
}

void deregister_window(ncclComm_t handle, void* window) {
  check(api().ncclCommWindowDeregister(handle, static_cast<ncclWindow_t>(window)), "ncclCommWindowDeregister");
}

#else

bool has_usable_windows() { return false; }
void* allocate_for_window(std::size_t) { throw std::logic_error("built without NCCL's windows"); }
void free_for_window(void*) {}
void register_window(ncclComm_t, void*, std::size_t, void**) {}
void deregister_window(ncclComm_t, void*) {}

#endif

}  // namespace gradsync::detail::nccl
