// What a forked child inherits. It has the parent's objects but none of their threads, and their shared memory, sockets
// and communicators are still the parent's. So the child neither uses nor destroys them.
#pragma once

#include <memory>

namespace gradsync::detail {

/// The base of an object that belongs to the process that made it.
class Inheritable {
 public:
  /// From now on a forked child marks `object` as inherited, and keeps a reference to it for good.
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
