#pragma once

#include <functional>
#include <optional>
#include <string>

#include <gradsync/config.hpp>

namespace gradsync {

/// A key-value store for the rendezvous, which all ranks can reach. Keys and values are ASCII, of up to 64 KiB. Entries
/// from an earlier group do no harm, but groups that start at the same time need a store each.
///
/// Several of the library's threads may call the functions at once, for as long as the group lives, so they must own
/// what they use. An exception from them fails the rendezvous; later it only costs the group its side channel.
struct Store {
  /// Creates or replaces the value of `key`.
  std::function<void(const std::string& key, const std::string& value)> set{};
  /// Returns the latest value of `key`, or nothing if there is none yet.
  std::function<std::optional<std::string>(const std::string& key)> get{};
};

/// Returns a store of small files in `path`, a directory that all ranks share. It is created when first needed.
GRADSYNC_API Store directory_store(const std::string& path);

}  // namespace gradsync
