#include "comm/group/submit.hpp"

#include "comm/base/reject.hpp"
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

Operation make_operation(const Backend& backend, Kind kind, BufferList inputs, BufferList outputs, const char* call) {
  if (call == nullptr) call = name_of(kind);
  backend.require_own(call);
  Operation operation{.kind = kind,
                      .label = {call},
                      .device = backend.context().device,
                      .inputs = {inputs.begin(), inputs.end()},
                      .outputs = {outputs.begin(), outputs.end()}};
  std::optional<Device> device;
  for (const BufferList list : {inputs, outputs}) {
    for (const Buffer& buffer : list) {
      check_buffer(call, buffer);
      if (device.value_or(buffer.device) != buffer.device) reject("{}: the buffers lie on different devices", call);
      device = buffer.device;
    }
  }
  if (device && *device != operation.device && !(device->is_host() && backend.reduces_host_memory())) {
    reject("{}: Buffer::device says {}, but this {} group works on {}", call, describe(*device), backend.name(),
           describe(operation.device));
  }
  for (const BufferList list : {inputs, outputs}) {
    for (const Buffer& buffer : list) check_address(call, buffer);
  }
  if (operation.outputs.size() > 1) check_apart(call, operation.outputs);
  operation.device = device.value_or(operation.device);
  return operation;
}

Work issue(const std::shared_ptr<Backend>& backend, Operation operation, const std::optional<Stream>& stream) {
  if (!operation.device.is_host()) {
    const Stream followed = stream_or_current(stream, operation.device);
    operation.captured = backend->captures(operation.label.what, followed);
    backend->wait_stream(followed, operation.captured);
  }
  return Access::work(backend, backend->submit(operation));
}

}  // namespace gradsync::detail
