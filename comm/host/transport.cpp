#include "comm/host/transport.hpp"

#include <map>

namespace gradsync::detail::host {

Transport::Transport(int rank, std::span<const std::uint64_t> host_ids)
    : rank_(rank), size_(static_cast<int>(host_ids.size())) {
  std::map<std::uint64_t, std::size_t> known;
  for (int other = 0; other < size_; ++other) {
    const std::size_t host = known.try_emplace(host_ids[static_cast<std::size_t>(other)], known.size()).first->second;
    hosts_.ranks.resize(known.size());
    if (other == rank_) {
      hosts_.host = host;
      hosts_.local_rank = hosts_.ranks[host].size();
    }
    hosts_.ranks[host].push_back(other);
  }
}

void Transport::separate_hosts() {
  hosts_ = {.ranks = {}, .host = static_cast<std::size_t>(rank_)};
  for (int rank = 0; rank < size_; ++rank) hosts_.ranks.push_back({rank});
}

std::uint64_t Transport::agree_on_max(std::uint64_t value, const Wait& wait) {
  // Each round doubles how many ranks' values a rank has heard of. Hearing of one twice does no harm to a maximum.
  own_value_ = value;
  for (int distance = 1; distance < size_; distance *= 2) {
    recv(&other_value_, sizeof(value), (rank_ + size_ - distance) % size_);
    send(&own_value_, sizeof(value), (rank_ + distance) % size_);
    complete(wait);
    own_value_ = std::max(own_value_, other_value_);
  }
  return own_value_;
}

std::uint64_t Transport::broadcast_on_host(std::uint64_t value, const Wait& wait) {
  const std::vector<int>& here = hosts_.local_ranks();
  own_value_ = value;
  // Each round doubles how many ranks have the value.
  const std::size_t self = hosts_.local_rank;
  for (std::size_t have = 1; have < here.size(); have *= 2) {
    if (self < have && self + have < here.size()) send(&own_value_, sizeof(value), here[self + have]);
    if (self >= have && self < 2 * have) recv(&own_value_, sizeof(value), here[self - have]);
    complete(wait);
  }
  return own_value_;
}

}  // namespace gradsync::detail::host
