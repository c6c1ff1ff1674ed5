#include <unistd.h>

#include <gradsync/process_group.hpp>

#include "comm/group/backend.hpp"

namespace gradsync {

TimeoutExtension::TimeoutExtension(const ProcessGroup& group, std::chrono::milliseconds limit) {
  const detail::Backend& backend = detail::Access::backend(group);
  backend.require_own("TimeoutExtension");
  const detail::Context& context = backend.context();
  const auto end = detail::Clock::now() + detail::checked_timeout(limit);
  const auto& extensions = context.failure->extensions();
  extensions->open(end);
  open_ = {nullptr, [extensions, end, timeout = context.timeout, pid = getpid()](void*) {
             if (getpid() == pid) extensions->close(end, timeout);
           }};
}

}  // namespace gradsync
