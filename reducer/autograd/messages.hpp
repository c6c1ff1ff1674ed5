// The internal calls of distributed autograd, and what they carry.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "comm/rpc/codec.hpp"
#include "reducer/autograd/contexts.hpp"

namespace gradsync::detail::remote {

/// Takes a `Ledger`.
inline constexpr const char* kRelease = "releasing a context";

// These take an `About`.

/// Returns the `Origin`s that are reached from the send nodes.
inline constexpr const char* kExplore = "exploring the graph";
/// Returns when the worker has finished.
inline constexpr const char* kRun = "backward";
/// For one send node, with one tensor or none.
inline constexpr const char* kGradient = "delivering a gradient";
/// Returns an `Activity`.
inline constexpr const char* kAsk = "asking after backward";
inline constexpr const char* kGiveUp = "giving up backward";

struct About {
  ContextId context = 0;
  PassId pass = 0;
  /// Send nodes of the callee.
  std::vector<std::uint64_t> origins{};
  /// Which term of its send node's sum a gradient is.
  std::size_t term = 0;
};

struct Origin {
  int worker = 0;
  std::uint64_t number = 0;
};

/// What a worker is doing in a pass. The later in this list, the more likely it is what holds the pass up.
struct Activity {
  enum class Kind : std::uint8_t { finished, waiting, sending, computing, silent };

  Kind kind = Kind::finished;
  std::string node{};
};

void fields(auto& archive, Ledger& ledger) { archive(ledger.next, ledger.open); }
void fields(auto& archive, About& about) { archive(about.context, about.pass, about.origins, about.term); }
void fields(auto& archive, Origin& origin) { archive(origin.worker, origin.number); }
void fields(auto& archive, Activity& activity) { archive(activity.kind, activity.node); }

}  // namespace gradsync::detail::remote
