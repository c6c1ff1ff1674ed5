// The internal calls of distributed autograd, and what they carry.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "comm/rpc/codec.hpp"
#include "reducer/autograd/contexts.hpp"

namespace gradsync::detail::remote {

/// Takes a `OpenContexts`.
inline constexpr const char* kRelease = "releasing a context";

// These take an `PassRequest`.

/// Returns the `SendRef`s that are reached from the send nodes.
inline constexpr const char* kExplore = "exploring the graph";
/// Returns when the worker has finished.
inline constexpr const char* kRun = "backward";
/// For one send node, with one tensor or none.
inline constexpr const char* kGradient = "delivering a gradient";
/// Returns an `Activity`.
inline constexpr const char* kGetActivity = "asking after backward";
inline constexpr const char* kAbort = "giving up backward";

struct PassRequest {
  ContextId context = 0;
  PassId pass = 0;
  /// Send nodes of the callee.
  std::vector<std::uint64_t> send_ids{};
  /// Which term of its send node's sum a gradient is.
  std::size_t term = 0;
};

struct SendRef {
  int worker = 0;
  std::uint64_t send_id = 0;
};

/// What a worker is doing in a pass. The later in this list, the more likely it is what holds the pass up.
struct Activity {
  enum class Kind : std::uint8_t { finished, waiting, sending, computing, silent };

  Kind kind = Kind::finished;
  std::string node{};
};

void fields(auto& archive, OpenContexts& list) { archive(list.next, list.open); }
void fields(auto& archive, PassRequest& request) {
  archive(request.context, request.pass, request.send_ids, request.term);
}
void fields(auto& archive, SendRef& send) { archive(send.worker, send.send_id); }
void fields(auto& archive, Activity& activity) { archive(activity.kind, activity.node); }

}  // namespace gradsync::detail::remote
