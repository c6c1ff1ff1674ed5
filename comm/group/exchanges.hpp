// The collectives whose counts differ from rank to rank, as sends and receives. Their lists have a buffer for each
// rank. Empty buffers travel too, so that a rank which expects data where its peer has none gets an error.
#pragma once

#include <span>

#include "comm/group/operation.hpp"

namespace gradsync::detail::op {

/// `input` may be `outputs[self]`.
Exchange allgatherv(const Buffer& input, std::span<const Buffer> outputs, int self);
Exchange alltoallv(std::span<const Buffer> inputs, std::span<const Buffer> outputs, int self);
/// In these two the list is empty except on `root`.
Exchange gather(const Buffer& input, std::span<const Buffer> outputs, int root, int self);
Exchange scatter(std::span<const Buffer> inputs, const Buffer& output, int root, int self);

/// This one is not a collective.
Exchange send_recv(std::vector<PeerBuffer> sends, std::vector<PeerBuffer> recvs);

}  // namespace gradsync::detail::op
