// Models the device and pinned memory that NVIDIA's library allocates, as host mappings. No kernel runs, so few pages
// are touched, and a communicator's hundreds of megabytes use almost no real memory. The GPU's capacity is not
// modelled.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "tests/sim/memory.hpp"

namespace gradsync::sim::simulated_host {

/// The object behind a CUmemGenericAllocationHandle. It is a memfd, so that it can be exported to a peer.
struct Physical;

struct Mapping {
  std::byte* start;
  std::size_t size_bytes;
  int device;
  Memory kind;
  /// Null unless cuMemMap made the mapping.
  Physical* physical = nullptr;
};

/// Returns the mapping that contains `data`, whether NVIDIA's library or the program allocated it.
std::optional<Mapping> find_mapping(const void* data);

/// While this guard exists, the thread's allocations are counted as the program's instead of NCCL's.
class ForTheCaller {
 public:
  ForTheCaller();
  ~ForTheCaller();
  ForTheCaller(const ForTheCaller&) = delete;
  ForTheCaller& operator=(const ForTheCaller&) = delete;
};

/// How many buffers NVIDIA's library has created or imported on `device`. The number rises whenever it connects.
std::uint64_t buffers_made(int device);

// These back the runtime's allocation calls, and give zeroed memory. NCCL uses memory `from_pool` for graphs and
// windows, so `buffers_made` does not count it.
bool allocate_zeroed(void** data, std::size_t size_bytes, Memory kind, bool from_pool = false);
bool free_allocation(void* data);

// These back the driver's virtual memory calls. A multicast object is not counted as device memory.
Physical* create_physical(std::size_t size_bytes, Memory kind);
Physical* import_physical(int file);
int export_physical(const Physical* physical);
void retain(Physical* physical);
void release_physical(Physical* physical);
void* reserve_addresses(std::size_t size_bytes, std::size_t alignment);
bool map_physical(void* start, std::size_t size_bytes, std::size_t offset, Physical* physical);
void unmap_physical(void* start, std::size_t size_bytes);

}  // namespace gradsync::sim::simulated_host
