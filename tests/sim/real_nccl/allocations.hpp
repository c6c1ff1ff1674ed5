// The memory that NVIDIA's library allocates. It is mapped but hardly touched, since no kernel runs, so a
// communicator's hundreds of megabytes cost next to nothing.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "tests/sim/memory.hpp"

namespace gradsync::sim::pretend {

/// What a handle of the driver's virtual memory calls stands for: a file in memory, so that it can be sent to a peer.
struct Physical;

struct Mapping {
  std::byte* start;
  std::size_t size_bytes;
  int device;
  Memory kind;
  /// Null unless cuMemMap made the mapping.
  Physical* physical = nullptr;
};

/// The mapping that holds `data`, be it the library's or the program's.
std::optional<Mapping> find_mapping(const void* data);

/// While one exists, what this thread allocates is the program's and is not counted as NCCL's.
class ForTheCaller {
 public:
  ForTheCaller();
  ~ForTheCaller();
  ForTheCaller(const ForTheCaller&) = delete;
  ForTheCaller& operator=(const ForTheCaller&) = delete;
};

/// How many buffers the library has made or imported on `device`. It rises whenever the library connects.
std::uint64_t buffers_made(int device);

// The runtime's calls. The memory is zeroed. What comes `from_pool` is for graphs and windows, and is not a buffer.
bool allocate_zeroed(void** data, std::size_t size_bytes, Memory kind, bool from_pool = false);
bool free_allocation(void* data);

// The driver's calls. A multicast object is not device memory.
Physical* create_physical(std::size_t size_bytes, Memory kind);
Physical* import_physical(int file);
int export_physical(const Physical* physical);
void retain(Physical* physical);
void release_physical(Physical* physical);
void* reserve_addresses(std::size_t size_bytes, std::size_t alignment);
bool map_physical(void* start, std::size_t size_bytes, std::size_t offset, Physical* physical);
void unmap_physical(void* start, std::size_t size_bytes);

}  // namespace gradsync::sim::pretend
