#include "comm/host/collectives.hpp"

#include <array>
#include <cstring>

#include "comm/device/host/reduce.hpp"

namespace gradsync::detail::mpi {

Round Collectives::whole(const Operation& operation, std::size_t index) const {
  const auto ranks = static_cast<std::size_t>(transport_.size());
  const Kind kind = operation.kind;
  const auto blocks = [](const Buffer& buffer, std::size_t number) {
    return Blocks{bytes_of(buffer), number, size_bytes(buffer) / number};
  };
  if (kind == Kind::send || kind == Kind::recv || kind == Kind::broadcast) {
    const Buffer& buffer = kind == Kind::send ? operation.inputs[index] : operation.outputs[index];
    const bool sends = kind == Kind::send || (kind == Kind::broadcast && operation.peer == transport_.rank());
    return {sends ? blocks(buffer, 1) : Blocks{}, sends ? Blocks{} : blocks(buffer, 1), buffer.count, buffer.dtype};
  }
  const Buffer& input = operation.inputs[index];
  const Blocks read = blocks(input, kind == Kind::allgather ? 1 : ranks);
  return {read, blocks(operation.outputs[index], kind == Kind::reduce_scatter ? 1 : ranks), input.count / read.number,
          input.dtype};
}

void Collectives::run(const Operation& operation, const Round& round, const Wait& wait) {
  const auto self = static_cast<std::size_t>(transport_.rank());
  switch (operation.kind) {
    case Kind::send:
      transport_.send(round.read.first, round.block_bytes(), operation.peer);
      transport_.complete(wait);
      break;
    case Kind::recv:
      transport_.recv(round.written.first, round.block_bytes(), operation.peer);
      transport_.complete(wait);
      break;
    case Kind::broadcast: broadcast(round, operation.peer, wait); break;
    case Kind::reduce_scatter: reduce_scatter(round, operation.arithmetic, wait); break;
    default:
      exchange(round.read, round.written, round.block_bytes(), wait);
      if (round.count > 0) {
        std::memmove(round.written.at(self), round.read.for_rank(self), round.block_bytes());
      }
  }
}

// A binomial tree: counted from the root, rank r hears from r without its lowest set bit.
void Collectives::broadcast(const Round& round, int root, const Wait& wait) {
  const int size = transport_.size();
  const int self = (transport_.rank() - root + size) % size;
  std::byte* data = self == 0 ? round.read.first : round.written.first;
  int bit = 1;
  while (bit < size && (self & bit) == 0) bit *= 2;
  if (self != 0) {
    transport_.recv(data, round.block_bytes(), (self - bit + root) % size);
    transport_.complete(wait);
  }
  for (bit /= 2; bit > 0; bit /= 2) {
    if (self + bit < size) transport_.send(data, round.block_bytes(), (self + bit + root) % size);
  }
  transport_.complete(wait);
}

void Collectives::exchange(const Blocks& outgoing, const Blocks& incoming, std::size_t block_bytes, const Wait& wait) {
  for (int distance = 1; distance < transport_.size(); ++distance) {
    const int peer = (transport_.rank() + distance) % transport_.size();
    const auto index = static_cast<std::size_t>(peer);
    transport_.send(outgoing.for_rank(index), block_bytes, peer);
    transport_.recv(incoming.at(index), block_bytes, peer);
  }
  transport_.complete(wait);
}

void Collectives::reduce_scatter(const Round& round, const Arithmetic& arithmetic, const Wait& wait) {
  const auto ranks = static_cast<std::size_t>(transport_.size());
  const auto self = static_cast<std::size_t>(transport_.rank());
  incoming_.resize(std::max(incoming_.size(), ranks * round.block_bytes()));
  const Blocks terms{incoming_.data(), ranks, round.block_bytes()};
  exchange(round.read, terms, round.block_bytes(), wait);

  sources_.resize(ranks);
  for (std::size_t rank = 0; rank < ranks; ++rank) sources_[rank] = rank == self ? round.read.at(self) : terms.at(rank);
  const std::array<void*, 1> destination{round.written.first};
  host::reduce({sources_, round.dtype, destination, round.dtype, round.count, arithmetic.op,
                arithmetic.divisor(transport_.size()), arithmetic.scale});
}

}  // namespace gradsync::detail::mpi
