// The rendezvous through a key-value store, which gives all ranks rank 0's id and confirms that they all have it. It
// runs along a `RankTree`, so that no rank's calls of the store grow with the job.
//
// A store may hold the keys of an earlier group, and joining with that id would hang. So rank r writes a fresh nonce to
// `hello-r`, its parent answers in `id-r` with that nonce and the id, and rank r replaces its nonce with the id. When
// its children are ready, it says so there too. When all are, rank 0 says so in `hello-0`. No rank continues before
// that, so all can be told of a later error. A rank that times out records that in `hello-r`, so that a rank that
// arrives even later does not blame it. Rank 0 adds its error, for the others to adopt.
#pragma once

#include <optional>
#include <string>

#include <gradsync/store.hpp>

#include "comm/health/context.hpp"

namespace gradsync::detail {

/// Every rank except rank 0 calls this first. Returns rank 0's id.
std::string receive_id(const Store& store, const Context& context);

/// Returns when all ranks have `id`, a word that begins with at least 32 hexadecimal digits. Rank 0 distributes it in
/// this call. The result says whether all ranks have passed the same `word`.
bool wait_for_all_ranks(const Store& store, const Context& context, const std::string& id,
                        const std::string& word = {});

/// After the rendezvous for `id`, this gives `text` to this rank's children in the tree, and returns its parent's.
std::optional<std::string> pass_to_children(const Store& store, const Context& context, const std::string& id,
                                            const std::string& text);

}  // namespace gradsync::detail
