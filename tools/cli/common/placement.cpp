#include "tools/cli/common/placement.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <compare>
#include <fstream>
#include <set>
#include <string>
#include <vector>

#include "tools/cli/common/memory.hpp"

namespace gradsync::cli {
namespace {

/// Hashes that identify a rank's host and its GPU there. The GPU's is 0 if it has none.
struct Seat {
  std::uint64_t host = 0;
  std::uint64_t gpu = 0;

  std::strong_ordering operator<=>(const Seat&) const = default;
};

/// The boot id tells machines of the same name apart.
std::uint64_t host_identity() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  std::string boot_id;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot_id;
  return std::hash<std::string>()(boot_id + name.data());
}

}  // namespace

Placement find_placement(const ProcessGroup& group, Device gpu) {
  Seat own{host_identity(), gpu_identity(gpu)};
  std::vector<Seat> all(static_cast<std::size_t>(group.size()));
  group.allgather(Buffer{&own, sizeof(own), DType::u8}, Buffer{all.data(), all.size() * sizeof(own), DType::u8})
      .synchronize();
  const bool all_have_one = std::ranges::count(all, 0U, &Seat::gpu) == 0;
  return {.host_ranks = static_cast<int>(std::ranges::count(all, own.host, &Seat::host)),
          .shares_gpu = own.gpu != 0 && std::ranges::count(all, own) > 1,
          .all_have_own_gpu = all_have_one && std::set(all.begin(), all.end()).size() == all.size()};
}

}  // namespace gradsync::cli
