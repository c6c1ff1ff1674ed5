#include "comm/host/device_staging.hpp"

#include <numeric>

namespace gradsync::detail::host {

void DeviceStaging::download(Concatenation& data, std::size_t begin, std::size_t count, std::byte* to) {
  data.for_each(begin, count, [&](const Buffer& piece, std::size_t offset) {
    bridge_->copy(to + (offset * size_of(piece.dtype)), piece.data, size_bytes(piece));
  });
}

void DeviceStaging::upload(const std::byte* from, Concatenation& data, std::size_t begin, std::size_t count) {
  data.for_each(begin, count, [&](const Buffer& piece, std::size_t offset) {
    bridge_->copy(piece.data, from + (offset * size_of(piece.dtype)), size_bytes(piece));
  });
}

void DeviceStaging::run(const op::Allreduce& allreduce, Allreduce& algorithm, const Wait& wait) {
  const std::size_t total = total_count(allreduce.buffers);
  std::byte* pinned = bridge_->pinned();
  Concatenation data(allreduce.buffers);
  std::size_t begin = 0;
  do {
    const Buffer round{pinned, std::min(2 * half_bytes() / size_of(allreduce.dtype), total - begin), allreduce.dtype};
    download(data, begin, round.count, pinned);
    bridge_->flush(wait);
    algorithm.run({&round, 1}, allreduce, wait);
    upload(pinned, data, begin, round.count);
    begin += round.count;
  } while (begin < total);
}

template <class Visit>
void DeviceStaging::for_each_round_of_shards(DType dtype, Visit visit) {
  const std::size_t most = 2 * block_bytes_ / size_of(dtype);
  std::size_t begin = 0;
  // Even an empty operation has one round, in which ranks that have issued something else are noticed.
  do {
    visit(Buffer{bridge_->pinned(), ranks_ * Slice::stride(shards_.count(0, begin, most), 1), dtype}, begin, most);
    begin += most;
  } while (begin < shards_.longest());
}

void DeviceStaging::run(const op::ReduceScatter& scatter, ShardExchange& algorithm, const Wait& wait) {
  shards_.assign(scatter.buffers, scatter.partition, ranks_);
  Concatenation outputs(scatter.outputs);
  for_each_round_of_shards(scatter.dtype, [&](const Buffer& round, std::size_t begin, std::size_t most) {
    for (std::size_t owner = 0; owner < ranks_; ++owner) {
      download(shards_.of(owner), begin, shards_.count(owner, begin, most), bytes_of(Slice::of(round, ranks_, owner)));
    }
    bridge_->flush(wait);
    const Buffer own = Slice::of(round, ranks_, self_);
    algorithm.reduce_scatter({&round, 1}, Partition::shards, {&own, 1}, scatter, wait);
    upload(bytes_of(own), outputs, begin, shards_.count(self_, begin, most));
  });
}

void DeviceStaging::run(const op::AllgatherShards& gather, ShardExchange& algorithm, const Wait& wait) {
  shards_.assign(gather.buffers, Partition::shards, ranks_);
  for_each_round_of_shards(gather.dtype, [&](const Buffer& round, std::size_t begin, std::size_t most) {
    const auto slice = [&](std::size_t owner) { return bytes_of(Slice::of(round, ranks_, owner)); };
    download(shards_.of(self_), begin, shards_.count(self_, begin, most), slice(self_));
    bridge_->flush(wait);
    algorithm.allgather({&round, 1}, gather.dtype, wait);
    for (std::size_t owner = 0; owner < ranks_; ++owner) {
      if (owner != self_) upload(slice(owner), shards_.of(owner), begin, shards_.count(owner, begin, most));
    }
  });
}

Round DeviceStaging::download(const Round& round, const Wait& wait) {
  const std::size_t block_bytes = round.block_bytes();
  Round pinned = round;
  pinned.read = {bridge_->pinned(), round.read.number, block_bytes};
  pinned.written = {bridge_->pinned() + half_bytes(), round.written.number, block_bytes};
  for (std::size_t i = 0; i < round.read.number; ++i) bridge_->copy(pinned.read.at(i), round.read.at(i), block_bytes);
  bridge_->flush(wait);
  return pinned;
}

void DeviceStaging::upload(const Round& pinned, const Round& round) {
  for (std::size_t i = 0; i < round.written.number; ++i)
    bridge_->copy(round.written.at(i), pinned.written.at(i), round.block_bytes());
}

double DeviceStaging::add_up(const Buffer& terms, const Wait& wait) {
  const auto* pinned = reinterpret_cast<const double*>(bridge_->pinned());
  const std::size_t most = half_bytes() / sizeof(double);
  double sum = 0;
  for (std::size_t begin = 0; begin < terms.count; begin += most) {
    const Buffer part = part_of(terms, begin, std::min(most, terms.count - begin));
    bridge_->copy(bridge_->pinned(), part.data, size_bytes(part));
    bridge_->flush(wait);
    sum = std::accumulate(pinned, pinned + part.count, sum);
  }
  return sum;
}

}  // namespace gradsync::detail::host
