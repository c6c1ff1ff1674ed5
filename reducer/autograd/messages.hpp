// The names of distributed autograd's internal handlers, and the messages that they exchange.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "comm/rpc/codec.hpp"
#include "reducer/autograd/contexts.hpp"

namespace gradsync::detail::remote {

/// Releases ended contexts. Its argument is an `OpenContexts`.
inline constexpr const char* kRelease = "releasing a context";

// The argument of each handler below is a `PassRequest`.

/// Explores the graph from the given send nodes, and returns a `SendRef` for each receive node that it reaches.
inline constexpr const char* kExplore = "exploring the graph";
/// Runs the worker's part of the pass, and returns when that has finished.
inline constexpr const char* kRun = "backward";
/// Delivers one gradient to one send node. The message has no tensor if the gradient is absent.
inline constexpr const char* kGradient = "delivering a gradient";
/// Returns the worker's `Activity`, from which the coordinator finds the straggler.
inline constexpr const char* kGetActivity = "asking after backward";
inline constexpr const char* kAbort = "giving up backward";

struct PassRequest {
  ContextId context = 0;
  PassId pass = 0;
  /// The send nodes on the callee to explore from, or the one to deliver a gradient to.
  std::vector<std::uint64_t> send_ids{};
  /// A delivered gradient's position in its send node's `OrderedSum`.
  std::size_t term = 0;
};

/// Identifies a send node on any worker.
struct SendRef {
  int worker = 0;
  std::uint64_t send_id = 0;
};

/// What a worker is doing in a pass. The later its `Kind` is in the list, the likelier the worker is the straggler.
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
