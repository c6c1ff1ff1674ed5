#pragma once

#include <cstddef>
#include <span>

namespace gradsync::detail::host {

/// Keeps a shared mapping from forked children for as long as it lives.
///
/// The kernel's copy-on-write does not apply to shared memory, so a child would write to the ranks' gradients and see
/// them change. In the child the mapping is therefore replaced by pages that cannot be accessed. The part that the user
/// has pointers into becomes a private copy from the moment of the fork, as ordinary memory would, unless copying it
/// would make forks slow. A child that touches a part that was not copied dies of SIGSEGV with an explanation.
class ForkGuard {
 public:
  /// The most that one fork copies, of all mappings together.
  static constexpr std::size_t kMostCopiedBytes = std::size_t{16} << 20;

  /// Both spans are whole pages. `user_part`, which the user has pointers into, lies within `mapping` or is empty.
  ForkGuard(std::span<std::byte> mapping, std::span<std::byte> user_part);
  ~ForkGuard();
  ForkGuard(const ForkGuard&) = delete;
  ForkGuard& operator=(const ForkGuard&) = delete;

 private:
  std::byte* start_;
};

}  // namespace gradsync::detail::host
