#pragma once

#include <functional>
#include <optional>
#include <string>

#include <gradsync/config.hpp>

namespace gradsync {

/// A key-value store that all ranks can reach, such as a launcher's. Keys and values are ASCII, of up to 64 KiB. What
/// an earlier group left in it does no harm, but groups that start at the same time need a store each.
///
/// The functions are called from threads of the library, several at once, for as long as the group lives. So they must
/// own what they use. What they throw fails start-up; later it only costs the group its side channel.
struct Store {
  /// Creates or replaces the value.
  std::function<void(const std::string& key, const std::string& value)> set{};
  /// The latest value, or nothing if there is none yet.
  std::function<std::optional<std::string>(const std::string& key)> get{};
};

/// A store of small files in `path`, a directory that all ranks share. It is created when first needed.
GRADSYNC_API Store directory_store(const std::string& path);

}  // namespace gradsync
