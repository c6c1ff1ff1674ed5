// The rendezvous through a key-value store, which gives all ranks rank 0's id and confirms that they all have it.
//
// A store may hold the keys of an earlier group, and joining with that id would hang. So rank r writes a fresh nonce to
// `hello-r`, rank 0 answers in `id-r` with that nonce and the id, and rank r replaces its nonce with the id. When all
// have, rank 0 says so in `hello-0`. No rank continues before that, so all can be told of a later error. A rank that
// times out records that in `hello-r`, so that a rank that arrives even later does not blame it.
#pragma once

#include <string>

#include <gradsync/store.hpp>

#include "comm/health/context.hpp"

namespace gradsync::detail {

/// Every rank except rank 0 calls this first. Returns rank 0's id.
std::string receive_id(const Store& store, const Context& context);

/// Returns when all ranks have `id`, a string of at least 32 hexadecimal digits. Rank 0 distributes it in this call.
void wait_for_all_ranks(const Store& store, const Context& context, const std::string& id);

}  // namespace gradsync::detail
