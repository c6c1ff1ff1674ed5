#pragma once

#include "comm/host/transport.hpp"
#include "comm/host/ucx/endpoints.hpp"

namespace gradsync::detail::host {

/// Makes the transport of all ranks of `endpoints`, which may be null if there is only one. `host_ids` has a number for
/// each rank, which is equal for ranks that can share memory.
std::unique_ptr<Transport> make_ucx_transport(std::shared_ptr<ucx::Endpoints> endpoints, int rank,
                                              const std::vector<std::uint64_t>& host_ids);

}  // namespace gradsync::detail::host
