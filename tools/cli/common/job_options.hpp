#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>

#include <gradsync/nccl.hpp>
#include <gradsync/reducer.hpp>

namespace gradsync::cli {

enum class Backend : std::uint8_t { automatic, mpi, nccl };

/// Of every command that runs as several ranks.
struct JobOptions {
  std::optional<int> ranks;
  Backend backend = Backend::automatic;
  std::chrono::milliseconds timeout = std::chrono::seconds(60);
  /// Only its tuning counts.
  NcclOptions nccl{};
  std::string flight_records;
  bool json = false;
};

}  // namespace gradsync::cli
