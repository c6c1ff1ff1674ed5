// Clients of gradsync's TCP store and of PyTorch's TCPStore.
#pragma once

#include <cstdint>

#include <gradsync/store.hpp>

#include "comm/bootstrap/tcp/address.hpp"
#include "comm/bootstrap/tcp/store_protocol.hpp"
#include "comm/health/context.hpp"

namespace gradsync::detail::tcp {

enum class ServedBy : std::uint8_t { rank_0, launcher, torchrun };

/// Connects and joins as the context's rank. It tries until the deadline, because the server may start later and its
/// name may not resolve until then, and it logs why it is waiting. Any error, here or later, fails the context's group.
Store connect_to_store(const Address& address, ServedBy server, const Job& job, const Context& context);

/// Whether a store of gradsync's is listening at `address`. It waits for up to a second.
bool answers_as_store(const Address& address);

}  // namespace gradsync::detail::tcp
