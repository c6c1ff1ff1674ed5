// Loads UCX at its first use. Merely by being loaded, UCX takes over SIGHUP and the signals of a crash, and patches the
// C library's mmap and its relatives; in 1.13 the patched mremap even ignores its fifth argument. Only variables that
// it reads at that moment can stop this, so nothing may link against it.
#pragma once

#include <ucp/api/ucp.h>

#define GRADSYNC_UCX_FUNCTIONS(X) \
  X(ucp_cleanup)                  \
  X(ucp_config_modify)            \
  X(ucp_config_read)              \
  X(ucp_config_release)           \
  X(ucp_ep_close_nbx)             \
  X(ucp_ep_create)                \
  X(ucp_init_version)             \
  X(ucp_request_cancel)           \
  X(ucp_request_check_status)     \
  X(ucp_request_free)             \
  X(ucp_tag_recv_nbx)             \
  X(ucp_tag_recv_request_test)    \
  X(ucp_tag_send_nbx)             \
  X(ucp_worker_arm)               \
  X(ucp_worker_create)            \
  X(ucp_worker_destroy)           \
  X(ucp_worker_flush_nbx)         \
  X(ucp_worker_get_address)       \
  X(ucp_worker_get_efd)           \
  X(ucp_worker_progress)          \
  X(ucp_worker_release_address)   \
  X(ucp_worker_signal)            \
  X(ucs_status_string)

namespace gradsync::detail::ucx {

/// UCX's functions, under their own names.
struct Api {
// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a name
#define GRADSYNC_UCX_MEMBER(name) decltype(&::name) name = nullptr;
  GRADSYNC_UCX_FUNCTIONS(GRADSYNC_UCX_MEMBER)
#undef GRADSYNC_UCX_MEMBER
};

/// Throws `UsageError` if UCX is not installed. The next call then looks again.
const Api& api();

}  // namespace gradsync::detail::ucx
