#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "comm/host/pieces.hpp"
#include "comm/host/transport.hpp"
#include "comm/host/tuning.hpp"

namespace gradsync::detail::host {

/// Reduce-scatter, allgather and allreduce by messages among some ranks, its *members*. The data is an array with one
/// *block* for each member. The steps and the peers grow with log(members), for any number of members.
///
/// The reduce-scatter is recursive halving with a radix of four, on a circle as in Bruck's algorithm. A member numbers
/// the blocks from its own, and at first holds them all. In each step it cuts those that it holds into four parts, and
/// sends each part but the first to the owner of that part's first block. It adds the parts that it receives to its
/// first part, and keeps only that. So it sends every block but its own exactly once. The first step carries the terms
/// in their own type, and the later ones carry partial sums in the wide type, so a result is rounded only once.
///
/// The allgather takes the same steps backwards, and an allreduce is one after the other. A small allreduce instead
/// gathers all terms on every member, which sums them in the members' order. That takes half as many steps.
///
/// Empty messages are sent too, so that no member succeeds unless all have issued the same operation.
class RecursiveExchange {
 public:
  /// Up to this many members need only one step, in which each sends to each other.
  static constexpr std::size_t kRadix = 4;

  /// This rank is `members[self]`.
  RecursiveExchange(Transport& transport, std::vector<int> members, std::size_t self, const Tuning& tuning);
  static RecursiveExchange of_all_ranks(Transport& transport, const Tuning& tuning);
  /// The members are the ranks with this one's local rank, one on each host. There are none if some host has no such
  /// rank, and the result must then not be used.
  static RecursiveExchange across_hosts(Transport& transport, const Tuning& tuning);

  /// Whether an allreduce of this size gathers all terms on every member.
  [[nodiscard]] bool is_small(std::size_t size_bytes, bool in_order) const;
  /// Reduces `terms` into `result`, which may be the same memory. The weights of `params` are indexed by member. With
  /// `in_order` the terms are summed in the members' order, which for a large array takes an all-to-all.
  void allreduce(const Buffer& terms, const Reduction& params, bool in_order, std::byte* result, const Wait& wait);

  // In these two, member i's block has `counts[i]` elements, and the blocks follow each other without gaps.

  /// Reduces this member's block of `terms` into `result`, which may be that block.
  void reduce_scatter(const std::byte* terms, std::span<const std::size_t> counts, const Reduction& params,
                      std::byte* result, const Wait& wait);
  void allgather(std::byte* data, std::span<const std::size_t> counts, DType dtype, const Wait& wait);

 private:
  /// A step of the reduce-scatter goes from `held` blocks to `kept`, and one of the allgather from `kept` to `held`.
  struct Step {
    std::size_t held;
    std::size_t kept;
    /// Where this member's block begins in the step's array. The later blocks wrap around at the array's end.
    std::size_t origin;
  };

  /// Fills `starts_`, and returns where this member's block begins in an array that is in the members' order.
  template <class CountOf>
  std::size_t divide(CountOf count_of);
  /// Calls `visit(at, count, offset)` for each message that carries `blocks` blocks from block `first` on: one, or two
  /// if they wrap around. `at` counts elements from the start of the array, and `offset` from that of block `first`.
  template <class Visit>
  void for_each_message(const Step& step, std::size_t first, std::size_t blocks, Visit visit) const;
  void reduce_steps(const std::byte* terms, std::size_t origin, Reduction params, std::size_t radix, std::byte* result,
                    const Wait& wait);
  void exchange_parts(const Step& step, const std::byte* data, std::size_t width, const Wait& wait);
  void sum_parts(const Step& step, const std::byte* data, const Reduction& params, std::byte* sums);
  void gather_steps(std::byte* data, std::size_t origin, std::size_t width, std::size_t radix, const Wait& wait);

  [[nodiscard]] std::size_t size() const { return members_.size(); }
  [[nodiscard]] std::size_t ahead(std::size_t distance) const { return (self_ + distance) % size(); }
  [[nodiscard]] std::size_t behind(std::size_t distance) const { return (self_ + size() - distance) % size(); }
  [[nodiscard]] std::size_t position(const Step& step, std::size_t block) const {
    return (step.origin + starts_[block]) % std::max<std::size_t>(starts_.back(), 1);
  }

  Transport& transport_;
  std::vector<int> members_;
  std::size_t self_;
  std::size_t small_bytes_;
  /// How many elements come before each block, counted from this member's own. The last entry is the total.
  std::vector<std::size_t> starts_;

  // Kept between calls, so that a steady step allocates nothing.
  std::vector<const void*> sources_;
  std::vector<double> weights_;
  std::vector<std::byte> incoming_;
  std::vector<std::byte> partial_sums_;
};

}  // namespace gradsync::detail::host
