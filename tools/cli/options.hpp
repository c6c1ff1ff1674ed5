#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include <gradsync/reducer.hpp>

namespace gradsync::cli {

enum class Backend : std::uint8_t { automatic, mpi, nccl };
enum class Compute : std::uint8_t { sleep, spin, none };

struct ReplayOptions {
  std::vector<std::string> traces;
  std::optional<int> ranks;
  Backend backend = Backend::automatic;
  Storage storage = Storage::views;
  Compute compute = Compute::sleep;
  double time_scale = 1;
  /// Without it the trace plays once, with no warm-up.
  std::optional<std::size_t> steps;
  std::size_t warmup = 2;
  std::optional<std::size_t> bucket_bytes;
  bool deterministic = false;
  std::chrono::milliseconds timeout = std::chrono::seconds(60);
  std::string dump;
  std::string flight_records;
  bool json = false;
};

/// The options, or an exit status if the arguments have been dealt with (`--help`, `--version`). Throws `BadInput`.
std::variant<ReplayOptions, int> parse_arguments(int argc, char** argv);

}  // namespace gradsync::cli
