#include "comm/rpc/envelope.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "comm/base/reject.hpp"
#include "comm/rpc/codec.hpp"
#include "comm/rpc/device_map.hpp"

namespace gradsync::detail::remote {

void fields(auto& archive, rpc::DevicePair& pair) { archive(pair.from, pair.to); }

void fields(auto& archive, TensorInfo& tensor) {
  archive(tensor.count, tensor.dtype, tensor.device, tensor.shape, tensor.send_id);
}

void fields(auto& archive, Envelope& envelope) {
  archive(envelope.kind, envelope.call, envelope.bytes, envelope.tensors);
  archive(envelope.handler, envelope.internal, envelope.depth, envelope.left_us, envelope.map);
  archive(envelope.context.id, envelope.context.ended);
  archive(envelope.fault.text, envelope.fault.worker, envelope.fault.timed_out);
  archive(envelope.detached_bytes, envelope.has_trailer);
}

namespace {

bool shape_fits(const TensorInfo& tensor) {
  // The product is taken in f64, which cannot overflow here and is exact for every count within the limit.
  double product = 1;
  for (const std::int64_t length : tensor.shape) product *= static_cast<double>(length);
  return tensor.shape.empty() || (std::ranges::min(tensor.shape) >= 0 && product == static_cast<double>(tensor.count));
}

void require_at_most(std::size_t most, std::size_t given, const char* what) {
  if (given > most) reject("{} {} are more than the limit of {}", given, what, most);
}

}  // namespace

void Fault::raise() const {
  if (timed_out) throw rpc::CallTimeout(text, worker);
  throw rpc::CallError(text, worker);
}

Fault Fault::caught(int worker) {
  constexpr std::size_t kMaxTextBytes = 64 << 10;
  const auto text_of = [&](const std::exception& error) {
    return std::string(std::string_view(error.what()).substr(0, kMaxTextBytes));
  };
  try {
    throw;
  } catch (const rpc::CallError& error) {
    return {text_of(error), error.worker(), dynamic_cast<const rpc::CallTimeout*>(&error) != nullptr};
  } catch (const std::exception& error) {
    return {text_of(error), worker};
  } catch (...) {
    return {"an unknown exception", worker};
  }
}

std::size_t Envelope::size_bytes() const {
  std::size_t total = bytes.size();
  for (const TensorInfo& tensor : tensors) total += tensor.size_bytes();
  return total;
}

void validate(const Envelope& envelope) {
  if (envelope.kind > Envelope::Kind::gone) reject("{} is no kind of message", static_cast<int>(envelope.kind));
  require_at_most(rpc::kMostNameBytes, envelope.handler.size(), "bytes in a handler's name");
  require_at_most(rpc::kMostBytes, std::max(envelope.bytes.size(), envelope.detached_bytes), "bytes in a message");
  require_at_most(rpc::kMostTensors, envelope.tensors.size(), "tensors in a message");
  require_at_most(rpc::kMostDepth, static_cast<std::size_t>(envelope.depth) + 1, "nested calls");
  require_reversible(envelope.map);
  std::size_t total_bytes = 0;
  for (std::size_t index = 0; const TensorInfo& tensor : envelope.tensors) {
    require_at_most(rpc::kMostTensorBytes, tensor.count, "elements in a tensor");
    require_at_most(rpc::kMostDimensions, tensor.shape.size(), "dimensions");
    if (!shape_fits(tensor)) {
      reject("tensor {} has {} elements, but the shape [{}]", index, tensor.count, fmt::join(tensor.shape, ", "));
    }
    total_bytes += tensor.size_bytes();
    ++index;
  }
  require_at_most(rpc::kMostTensorBytes, total_bytes, "bytes of tensors in a message");
}

std::string serialize(const Envelope& envelope) { return to_bytes(envelope); }

Envelope deserialize(std::string_view bytes) {
  auto envelope = from_bytes<Envelope>(bytes);
  validate(envelope);
  return envelope;
}

}  // namespace gradsync::detail::remote
