#pragma once

#include <gradsync/process_group.hpp>

#include "comm/bootstrap/mesh_rendezvous.hpp"
#include "comm/host/tuning.hpp"

namespace gradsync::detail::host {

/// Collective. Starts a group that communicates through shared memory and UCX. A group of one has no channel in
/// `ranks`, and does not start UCX.
ProcessGroup make_ucx_group(Context context, ConnectedRanks ranks, const Tuning& tuning);

}  // namespace gradsync::detail::host
