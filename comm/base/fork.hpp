// A forked child has copies of the parent's objects but none of their threads, and their shared memory, sockets and
// communicators still belong to the parent. So the child must neither use nor destroy those objects.
#pragma once

#include <memory>

namespace gradsync::detail {

/// The base of an object that belongs to the process that made it.
class Inheritable {
 public:
  /// Registers `object`, so that a later fork marks the child's copy as inherited and never destroys it.
  static void track(const std::shared_ptr<Inheritable>& object);

  /// Throws `UsageError` in a forked child. Call it before taking a lock, which may have been held at the fork.
  void require_own(const char* call) const {
    if (inherited_) [[unlikely]]
      reject_inherited(call);
  }

 private:
  class Registry;

  [[noreturn]] static void reject_inherited(const char* call);

  bool inherited_ = false;
};

}  // namespace gradsync::detail
