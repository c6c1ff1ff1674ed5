#include "reducer/elastic/kept_state.hpp"

#include <cstring>

#include "comm/base/hash.hpp"
#include "comm/base/reject.hpp"
#include "comm/device/device_checks.hpp"
#include "comm/device/host/memory.hpp"
#include "comm/device/transfer.hpp"
#include "comm/group/host_exchange.hpp"

namespace gradsync::detail {

void KeptState::check_and_count(const Buffer& buffer, int kind) {
  check_buffer("keep", buffer);
  if (!buffer.device.is_host() && buffer.device != device_)
    reject("keep: a buffer is on {}, but the job is on {}", describe(buffer.device), describe(device_));
  check_address("keep", buffer);
  fingerprint_ = mix(fingerprint_, kind, buffer.count, static_cast<int>(buffer.dtype));
}

void KeptState::add(BufferList buffers) {
  KeptState changed = *this;
  for (const Buffer& buffer : buffers) {
    changed.check_and_count(buffer, 0);
    changed.buffers_.push_back(buffer);
  }
  *this = std::move(changed);
}

void KeptState::add(StateCallbacks callbacks) {
  if (!callbacks.save || !callbacks.load) reject("keep: the state needs both `save` and `load`");
  fingerprint_ = mix(fingerprint_, 1, hash_text(callbacks.signature));
  callbacks_.push_back(std::move(callbacks));
}

void KeptState::add_forward(BufferList buffers, const ProcessGroup& group) {
  KeptState changed = *this;
  for (const Buffer& buffer : buffers) {
    changed.check_and_count(buffer, 2);
    const std::size_t size = std::max<std::size_t>(size_bytes(buffer), 1);
    changed.forward_.push_back({buffer, buffer.device.is_host()
                                            ? host::allocate(size)
                                            : Access::backend(group).allocate(size, Memory::group)});
  }
  *this = std::move(changed);
}

void KeptState::take_snapshot() {
  for (const auto& [live, copy] : forward_) copy_bytes(copy.get(), live.data, size_bytes(live), live.device);
  has_snapshot_ = true;
}

void KeptState::restore_snapshot() const {
  if (!has_snapshot_) return;
  for (const auto& [live, copy] : forward_) copy_bytes(live.data, copy.get(), size_bytes(live), live.device);
}

void KeptState::wait() const { wait_for_current_stream(device_, timeout_); }

// The callbacks' strings come first, each after its length, and the forward state comes last.
std::string KeptState::pack() const {
  wait();
  std::string packed;
  for (const StateCallbacks& callbacks : callbacks_) {
    const std::string saved = callbacks.save();
    const std::uint64_t length = saved.size();
    packed.append(reinterpret_cast<const char*>(&length), sizeof(length)).append(saved);
  }
  std::vector<Buffer> all = buffers_;
  for (const Snapshot& snapshot : forward_) all.push_back(snapshot.live);
  std::size_t at = packed.size();
  std::size_t total = at;
  for (const Buffer& buffer : all) total += size_bytes(buffer);
  packed.resize(total);
  for (const Buffer& buffer : all) {
    copy_bytes(&packed[at], buffer.data, size_bytes(buffer), buffer.device);
    at += size_bytes(buffer);
  }
  wait();
  return packed;
}

void KeptState::unpack(std::string_view packed, bool with_forward_state) const {
  const auto take = [&](std::size_t size) {
    const std::string_view part = packed.substr(0, size);
    packed = packed.substr(size);
    return part;
  };
  const auto fill = [&](const Buffer& buffer) {
    copy_bytes(buffer.data, take(size_bytes(buffer)).data(), size_bytes(buffer), buffer.device);
  };
  for (const StateCallbacks& callbacks : callbacks_) {
    std::uint64_t length = 0;
    take(sizeof(length)).copy(reinterpret_cast<char*>(&length), sizeof(length));
    callbacks.load(std::string(take(length)));
  }
  for (const Buffer& buffer : buffers_) fill(buffer);
  for (std::size_t index = 0; with_forward_state && index < forward_.size(); ++index) fill(forward_[index].live);
  wait();
}

std::string broadcast_bytes(const ProcessGroup& group, int root, std::string_view bytes, bool want) {
  constexpr std::size_t kPieceBytes = std::size_t{16} << 20;
  Backend& backend = Access::backend(group);
  const Device device = group.device();
  const bool is_root = group.rank() == root;
  std::size_t total = bytes.size();
  const auto staging_of = [&](std::size_t size) {
    return device.is_host() ? host::allocate(size) : backend.allocate(size, Memory::group);
  };
  // Only `synchronize` shows that NCCL has delivered a piece, and not what an aborted kernel has left.
  const auto pass_on = [&](void* staging, const void* from, void* to, std::size_t size) {
    if (is_root) copy_bytes(staging, from, size, device);
    group.broadcast(Buffer{staging, size, DType::u8, device}, root).synchronize();
    if (to != nullptr) copy_bytes(to, staging, size, device);
    wait_for_current_stream(device, backend.context().timeout);
  };
  pass_on(staging_of(sizeof(total)).get(), &total, &total, sizeof(total));
  std::string received(want ? total : 0, '\0');
  const auto staging = staging_of(std::clamp<std::size_t>(total, 1, kPieceBytes));
  for (std::size_t at = 0; at < total; at += kPieceBytes)
    pass_on(staging.get(), is_root ? &bytes[at] : nullptr, want ? &received[at] : nullptr,
            std::min(kPieceBytes, total - at));
  return received;
}

}  // namespace gradsync::detail
