#include "comm/group/submit.hpp"

#include "comm/base/reject.hpp"
#include "comm/device/current_stream.hpp"
#include "comm/device/device_checks.hpp"

namespace gradsync::detail {
namespace {

void check_apart(const char* call, std::vector<Buffer> written) {
  const auto address = [](const Buffer& buffer) { return reinterpret_cast<std::uintptr_t>(buffer.data); };
  std::erase_if(written, [](const Buffer& buffer) { return buffer.count == 0; });
  std::ranges::sort(written, {}, address);
  const auto overlap = [&](const Buffer& a, const Buffer& b) { return address(a) + size_bytes(a) > address(b); };
  if (std::ranges::adjacent_find(written, overlap) != written.end())
    reject("{}: two of the buffers to be written overlap", call);
}

}  // namespace

Operation checked_operation(const Backend& backend, const char* call, Buffers read, Buffers written) {
  backend.require_own(call);
  Operation operation{.label = {call}, .device = backend.context().device, .from_user = true};
  std::optional<Device> device;
  for (const Buffers list : {read, written}) {
    for (const Buffer& buffer : list) {
      check_buffer(call, buffer);
      if (device.value_or(buffer.device) != buffer.device) reject("{}: the buffers lie on different devices", call);
      device = buffer.device;
    }
  }
  if (device && *device != operation.device && !(device->is_host() && backend.capabilities().reduces_host_memory)) {
    reject("{}: Buffer::device says {}, but this {} group works on {}", call, describe(*device),
           backend.capabilities().name, describe(operation.device));
  }
  for (const Buffers list : {read, written}) {
    for (const Buffer& buffer : list) check_address(call, buffer);
  }
  if (written.size() > 1) check_apart(call, to_vector(written));
  operation.device = device.value_or(operation.device);
  return operation;
}

bool captures(const Backend& backend, const char* call, Stream stream) {
  if (!is_captured(backend.context().device, stream)) return false;
  if (const char* reason = backend.capabilities().why_not_captured)
    reject("{}: this cannot be captured in a CUDA graph, because {}", call, reason);
  return true;
}

void forbid_capture(const Backend& backend, const char* call, Stream stream) {
  if (captures(backend, call, stream))
    reject("{}: this cannot be captured in a CUDA graph, because the host waits for it", call);
}

Work submit_after(const std::shared_ptr<Backend>& backend, Operation& operation, const std::optional<Stream>& stream) {
  if (!operation.device.is_host()) {
    const Stream producer = stream_or_current(stream, operation.device);
    operation.captured = captures(*backend, operation.label.what, producer);
    backend->wait_stream(producer, operation.captured);
  }
  return Access::work(backend, backend->submit(operation));
}

}  // namespace gradsync::detail
