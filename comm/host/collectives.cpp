#include "comm/host/collectives.hpp"

#include <cstring>

namespace gradsync::detail::host {

// A binomial tree: counted from the root, rank r receives from r with its lowest set bit cleared.
void broadcast_by_messages(Transport& transport, const Round& round, int root, const Wait& wait) {
  const int size = transport.size();
  const int self = (transport.rank() - root + size) % size;
  std::byte* data = self == 0 ? round.read.first : round.written.first;
  int bit = 1;
  while (bit < size && (self & bit) == 0) bit *= 2;
  if (self != 0) {
    transport.recv(data, round.block_bytes(), (self - bit + root) % size);
    transport.complete(wait);
  }
  for (bit /= 2; bit > 0; bit /= 2) {
    if (self + bit < size) transport.send(data, round.block_bytes(), (self + bit + root) % size);
  }
  transport.complete(wait);
}

void exchange_by_messages(Transport& transport, const Round& round, const Wait& wait) {
  for (int distance = 1; distance < transport.size(); ++distance) {
    const int peer = (transport.rank() + distance) % transport.size();
    const auto index = static_cast<std::size_t>(peer);
    transport.send(round.read.for_rank(index), round.block_bytes(), peer);
    transport.recv(round.written.at(index), round.block_bytes(), peer);
  }
  transport.complete(wait);
  const auto self = static_cast<std::size_t>(transport.rank());
  if (round.count > 0) std::memmove(round.written.at(self), round.read.for_rank(self), round.block_bytes());
}

}  // namespace gradsync::detail::host
