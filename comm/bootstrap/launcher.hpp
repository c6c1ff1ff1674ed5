// Reads the variables of the launcher that started this process. docs/launching.md states the rules.
#pragma once

#include <optional>
#include <string>

#include <gradsync/init.hpp>

#include "comm/bootstrap/tcp/store_client.hpp"

namespace gradsync::detail {

inline constexpr const char* kOwnMpi = "mpi";

/// Where the variables say that the ranks meet.
struct StoreLocation {
  /// If this is not empty, the store is that directory and the rest means nothing.
  std::string directory{};
  tcp::Address address{};
  tcp::ServedBy server = tcp::ServedBy::rank_0;
  tcp::Job job{};
};

/// Throws `UsageError` if the variables name no store, or are malformed.
StoreLocation find_store(const Launch& launch);

/// Some of MPI's launchers tell the world size only to MPI.
bool size_is_a_guess(const Launch& launch);

/// Returns a variable's value without surrounding white space, or nothing if it is unset or empty.
std::optional<std::string> read_variable(const char* name);

/// Returns the first host of one of Slurm's lists, such as "gpu07" for "gpu[07-09,12],login".
std::string first_slurm_host(const std::string& list);

}  // namespace gradsync::detail
