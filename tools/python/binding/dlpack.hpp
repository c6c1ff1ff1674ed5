// Converts DLPack capsules to buffers. A capsule is read but not consumed, so its tensor stays alive for as long as
// Python holds the capsule.
#pragma once

#include <gradsync/buffer.hpp>
#include <gradsync/parameter.hpp>
#include <gradsync/process_group.hpp>

#include "tools/python/binding/python.hpp"

namespace gradsync::python {

template <>
struct Convert<Buffer> {
  /// Rejects a tensor that is not contiguous, or whose dtype or device the library does not support.
  static Buffer from(PyObject* capsule);
};

/// Buffers for a collective that does no arithmetic, so a tensor of an unsupported dtype is accepted as bytes.
struct RawBuffers {
  std::vector<Buffer> buffers;
};

template <>
struct Convert<RawBuffers> {
  static RawBuffers from(PyObject* capsules);
};

template <>
struct Convert<Gradient> {
  static Gradient from(PyObject* capsule) {
    const Buffer buffer = Convert<Buffer>::from(capsule);
    return {buffer.data, buffer.count, buffer.dtype, buffer.device};
  }
  /// Python receives only the gradient's address.
  static Ref to(const Gradient& gradient) { return checked(PyLong_FromVoidPtr(gradient.data)); }
};

/// Python passes a `cudaStream_t` as an integer.
template <>
struct Convert<Stream> {
  static Stream from(PyObject* number) { return Stream(checked_value(PyLong_AsVoidPtr(number))); }
};

/// Python receives the CUDA device's index, or None for the host.
template <>
struct Convert<Device> {
  static Ref to(Device device) { return to_python(device.is_host() ? std::nullopt : std::optional(device.index())); }
};

}  // namespace gradsync::python
