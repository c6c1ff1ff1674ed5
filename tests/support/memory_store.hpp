#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include <gradsync/store.hpp>

namespace gradsync::test {

/// A store for ranks that are threads of one process.
inline Store memory_store() {
  struct Shared {
    std::mutex mutex;
    std::map<std::string, std::string> values;
  };
  const auto shared = std::make_shared<Shared>();
  return {.set =
              [shared](const std::string& key, const std::string& value) {
                const std::lock_guard lock(shared->mutex);
                shared->values[key] = value;
              },
          .get = [shared](const std::string& key) -> std::optional<std::string> {
            const std::lock_guard lock(shared->mutex);
            const auto found = shared->values.find(key);
            return found == shared->values.end() ? std::nullopt : std::optional(found->second);
          }};
}

}  // namespace gradsync::test
