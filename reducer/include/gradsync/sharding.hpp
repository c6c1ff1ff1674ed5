// The rules by which a sharded Reducer divides the parameters among the ranks. They need no group and never change, so
// a checkpoint that one world size wrote can be read by another.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include <gradsync/config.hpp>
#include <gradsync/parameter.hpp>

namespace gradsync {

/// A range of a flattened parameter: `count` elements, starting at index `begin`.
struct Shard {
  std::size_t begin = 0;
  std::size_t count = 0;
};

enum class ShardRule : std::uint8_t {
  /// Every parameter is cut into a shard for each rank, as in ZeRO. That suits optimisers that work element by element.
  elements,
  /// Every parameter belongs whole to one rank, as Muon and Shampoo need. The other ranks' shards of it are empty.
  whole_parameters,
};

/// Returns the shard of `rank` in a parameter of `count` elements, under `ShardRule::elements`. Throws `UsageError`
/// unless `rank` is from 0 to `world_size` - 1.
GRADSYNC_API Shard element_shard(std::size_t count, int world_size, int rank);

/// Returns each parameter's owner under `ShardRule::whole_parameters`, or -1 for a sparse one, which every rank has.
/// From the largest in bytes to the smallest, each goes to the rank that has the fewest bytes so far. Ties go to the
/// earlier parameter and the lower rank. Throws `UsageError` unless `world_size` is positive.
GRADSYNC_API std::vector<int> parameter_owners(const std::vector<Parameter>& parameters, int world_size);

}  // namespace gradsync
