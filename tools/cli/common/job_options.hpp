#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>

#include <gradsync/nccl.hpp>
#include <gradsync/reducer.hpp>

namespace gradsync::cli {

enum class Backend : std::uint8_t { automatic, mpi, nccl };

/// The options of every command that runs on several ranks.
struct JobOptions {
  std::optional<int> ranks;
  Backend backend = Backend::automatic;
  std::chrono::milliseconds timeout = std::chrono::seconds(60);
  /// The device, timeout and diagnostics in here are overwritten when the group is made.
  NcclOptions nccl{};
  std::string flight_records;
  bool json = false;
};

}  // namespace gradsync::cli
