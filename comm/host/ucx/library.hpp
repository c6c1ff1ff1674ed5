// UCX's errors and settings.
#pragma once

#include <memory>

#include "comm/bootstrap/tcp/address.hpp"
#include "comm/host/ucx/loader.hpp"

namespace gradsync::detail::ucx {

/// Throws `std::runtime_error` unless `status` is `UCS_OK`.
void check(ucs_status_t status, const char* call);

using OwnedContext = std::unique_ptr<ucp_context, void (*)(ucp_context_h)>;

/// Makes a context for tagged messages over `interface` and, unless that is loopback, the host's InfiniBand ports.
/// Each of UCX's own variables that is set wins over the setting made here.
OwnedContext make_context(const tcp::Interface& interface, int ranks);

}  // namespace gradsync::detail::ucx
