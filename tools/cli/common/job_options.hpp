#pragma once

#include <cctype>
#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include <gradsync/nccl.hpp>
#include <gradsync/reducer.hpp>

namespace gradsync::cli {

enum class Backend : std::uint8_t { automatic, mpi, nccl, ucx };

/// Returns `ProcessGroup::backend` as it is written in a sentence, such as "NCCL".
inline std::string title_of_backend(std::string_view backend) {
  std::string title(backend);
  for (char& letter : title) letter = static_cast<char>(std::toupper(letter));
  return title;
}

/// The options of every command that runs on several ranks.
struct JobOptions {
  std::optional<int> ranks;
  Backend backend = Backend::automatic;
  std::chrono::milliseconds timeout = std::chrono::seconds(60);
  /// The device, timeout and diagnostics in here are ignored.
  NcclOptions nccl{};
  std::string flight_records;
  bool json = false;
};

}  // namespace gradsync::cli
