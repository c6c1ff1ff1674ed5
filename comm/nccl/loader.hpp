// Finds NCCL at its first use. Nothing links against it, so one build also runs where NCCL is not installed, and never
// brings in another copy than the one that a framework needs.
#pragma once

#include <nccl.h>

#include <string_view>

// These functions are in every supported release.
#define GRADSYNC_NCCL_REQUIRED(X) \
  X(ncclAllGather)                \
  X(ncclAllReduce)                \
  X(ncclBroadcast)                \
  X(ncclCommAbort)                \
  X(ncclCommCount)                \
  X(ncclCommCuDevice)             \
  X(ncclCommDestroy)              \
  X(ncclCommFinalize)             \
  X(ncclCommGetAsyncError)        \
  X(ncclCommInitRankConfig)       \
  X(ncclCommSplit)                \
  X(ncclCommUserRank)             \
  X(ncclGetErrorString)           \
  X(ncclGetLastError)             \
  X(ncclGetUniqueId)              \
  X(ncclGetVersion)               \
  X(ncclGroupEnd)                 \
  X(ncclGroupStart)               \
  X(ncclRecv)                     \
  X(ncclReduce)                   \
  X(ncclReduceScatter)            \
  X(ncclSend)

// These are newer, so the headers may lack them, and they are null if the library does.
#define GRADSYNC_NCCL_CAN_SIMULATE (NCCL_VERSION_CODE >= NCCL_VERSION(2, 22, 0))
#define GRADSYNC_NCCL_HAS_WINDOWS (NCCL_VERSION_CODE >= NCCL_VERSION(2, 27, 0))
#if GRADSYNC_NCCL_HAS_WINDOWS
#define GRADSYNC_NCCL_OPTIONAL(X) \
  X(ncclGroupSimulateEnd) X(ncclMemAlloc) X(ncclMemFree) X(ncclCommWindowRegister) X(ncclCommWindowDeregister)
#elif GRADSYNC_NCCL_CAN_SIMULATE
#define GRADSYNC_NCCL_OPTIONAL(X) X(ncclGroupSimulateEnd)
#else
#define GRADSYNC_NCCL_OPTIONAL(X)
#endif

namespace gradsync::detail::nccl {

/// The functions of one copy of NCCL, under their own names.
struct Api {
// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a name
#define GRADSYNC_NCCL_MEMBER(name) decltype(&::name) name = nullptr;
  GRADSYNC_NCCL_REQUIRED(GRADSYNC_NCCL_MEMBER)
  GRADSYNC_NCCL_OPTIONAL(GRADSYNC_NCCL_MEMBER)
#undef GRADSYNC_NCCL_MEMBER
};

/// Returns the NCCL that gradsync uses. The first call takes the one that is linked into the program, or else one that
/// the process has loaded, or else loads libnccl.so.2 from the loader's path or from where it was at build time.
///
/// Throws `UsageError`, starting with `call`, if there is none or it is too old. The next call then looks again.
const Api& api(std::string_view call = "NCCL");

/// Rejects a library that is missing or too old. `call` begins the message.
void require_supported_version(std::string_view call);

/// Throws `UsageError`, starting with `call`, unless the only NCCL that the caller can be seen to use is that of `api`.
/// A communicator does not say which copy made it, and any other copy would misread it.
void require_callers_library(std::string_view call);

}  // namespace gradsync::detail::nccl
