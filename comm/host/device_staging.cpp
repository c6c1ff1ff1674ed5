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
    round_.clear();
    for (std::size_t owner = 0; owner < ranks_; ++owner) {
      round_.push_back({bridge_->pinned() + (owner * 2 * block_bytes_), shards_.count(owner, begin, most), dtype});
    }
    visit(begin);
    begin += most;
  } while (begin < shards_.longest());
}

void DeviceStaging::run(const op::ReduceScatter& scatter, ShardExchange& algorithm, const Wait& wait) {
  shards_.assign(scatter.buffers, scatter.partition, ranks_);
  Concatenation outputs(scatter.outputs);
  for_each_round_of_shards(scatter.dtype, [&](std::size_t begin) {
    round_outputs_.clear();
    for (std::size_t owner = 0; owner < ranks_; ++owner) {
      download(shards_.of(owner), begin, round_[owner].count, bytes_of(round_[owner]));
      round_outputs_.push_back(one_each_.part(owner, round_[owner], ranks_, self_));
    }
    bridge_->flush(wait);
    algorithm.reduce_scatter(round_, one_each_, round_outputs_, scatter, wait);
    upload(bytes_of(round_[self_]), outputs, begin, round_[self_].count);
  });
}

void DeviceStaging::run(const op::AllgatherShards& gather, ShardExchange& algorithm, const Wait& wait) {
  shards_.assign(gather.buffers, gather.partition, ranks_);
  for_each_round_of_shards(gather.dtype, [&](std::size_t begin) {
    download(shards_.of(self_), begin, round_[self_].count, bytes_of(round_[self_]));
    bridge_->flush(wait);
    algorithm.allgather(round_, one_each_, gather.dtype, wait);
    for (std::size_t owner = 0; owner < ranks_; ++owner) {
      if (owner != self_) upload(bytes_of(round_[owner]), shards_.of(owner), begin, round_[owner].count);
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
