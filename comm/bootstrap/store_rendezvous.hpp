// How ranks that share nothing but a store come to hold the same id, and know that all of them do.
//
// A store may hold the keys of an earlier group, and joining with its id would hang. So rank r writes a fresh nonce to
// `hello-r`; rank 0 answers in `id-r` with that nonce and the id; and rank r replaces its hello with the id. When all
// have, rank 0 says so in `hello-0`. Only then does any rank go on, so that all of them can hear of an error in what
// follows. A rank that gives up says so in its hello, and is then not blamed by one that comes later still.
#pragma once

#include <string>

#include <gradsync/store.hpp>

#include "comm/health/context.hpp"

namespace gradsync::detail {

/// For the ranks other than 0. Returns rank 0's id.
std::string receive_id(const Store& store, const Context& context);

/// Collective. Rank 0 hands out `id` meanwhile, which is a word of at least 32 hexadecimal digits.
void wait_for_all_ranks(const Store& store, const Context& context, const std::string& id);

}  // namespace gradsync::detail
