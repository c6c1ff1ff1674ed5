#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "comm/host/shm/shared_memory.hpp"

namespace gradsync::detail::host {

/// What a rank publishes at the start of a collective, for the other ranks of its host to compare.
struct OpHeader {
  /// A hash of the collective's `Signature` and sequence number.
  std::uint64_t digest = 0;
  /// A hash of where the data lies in shared allocations, or 0 if some of it lies elsewhere.
  std::uint64_t placement = 0;
  /// How many zero ranges the rank has; see `ZeroLoads`.
  std::size_t zero_ranges = 0;
};

/// The ranks of one host, with a barrier and an error report in shared memory. Each rank also has a *staging area*
/// there: a small buffer through which it passes data to the others. It has nothing to do with `Storage::staged`.
class ShmGroup final : public FailureNotifier {
 public:
  /// Collective over the whole group. If any host cannot share the memory, all ranks get null and the cause in `error`.
  static std::shared_ptr<ShmGroup> make(Transport& transport, std::size_t staging_bytes, const Wait& wait,
                                        std::error_code& error);

  [[nodiscard]] std::size_t size() const { return ranks_.size(); }
  [[nodiscard]] std::size_t self() const { return self_; }
  [[nodiscard]] std::byte* staging_area(std::size_t local_rank) const;

  /// Returns only if all local ranks arrived before any of them failed. Their earlier writes are then visible to all.
  void barrier(const Wait& wait);

  /// A barrier that fails the group if the digests differ. Returns whether all ranks have the same nonzero placement.
  bool exchange_headers(const OpHeader& header, const Wait& wait);
  [[nodiscard]] const OpHeader& last_header(std::size_t index) const;

  /// A rank may send this much along with its header, by writing it to `next_parcel` first.
  static constexpr std::size_t kParcelBytes = std::size_t{4} << 10;
  [[nodiscard]] std::byte* next_parcel() const;
  [[nodiscard]] const std::byte* last_parcel(std::size_t index) const;

  void publish(const Report& report) noexcept override;
  std::optional<Report> poll() override;

 private:
  struct SharedState;
  struct RankState;
  struct Letter;

  ShmGroup(const Hosts& hosts, std::shared_ptr<SharedMemory> memory);

  [[nodiscard]] SharedState& shared_state() const;
  [[nodiscard]] RankState& state_of(std::size_t index) const;
  [[nodiscard]] Letter& letter_of(std::size_t index, std::uint32_t exchange) const;
  void sleep_until_passed(const Wait& wait) const;
  [[nodiscard]] bool passed(std::uint32_t state) const;

  std::vector<int> ranks_;
  std::size_t self_;
  std::shared_ptr<SharedMemory> memory_;
  std::uint32_t barriers_ = 0;
  std::uint32_t exchanges_ = 0;
};

}  // namespace gradsync::detail::host
