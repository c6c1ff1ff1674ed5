// Buffers from DLPack capsules. A capsule is only read, not consumed, so its tensor lives for as long as Python keeps
// it.
#pragma once

#include <gradsync/buffer.hpp>
#include <gradsync/parameter.hpp>
#include <gradsync/process_group.hpp>

#include "tools/python/binding/python.hpp"

namespace gradsync::python {

template <>
struct Convert<Buffer> {
  /// Refuses a tensor that is not contiguous, or whose type or device the library does not have.
  static Buffer from(PyObject* capsule);
};

/// Buffers that are only moved, so that those of other types can count as bytes.
struct Movables {
  std::vector<Buffer> buffers;
};

template <>
struct Convert<Movables> {
  static Movables from(PyObject* capsules);
};

template <>
struct Convert<Gradient> {
  static Gradient from(PyObject* capsule) {
    const Buffer buffer = Convert<Buffer>::from(capsule);
    return {buffer.data, buffer.count, buffer.dtype, buffer.device};
  }
  /// Its address.
  static Ref to(const Gradient& gradient) { return checked(PyLong_FromVoidPtr(gradient.data)); }
};

/// A `cudaStream_t` as a number.
template <>
struct Convert<Stream> {
  static Stream from(PyObject* number) { return Stream(checked_value(PyLong_AsVoidPtr(number))); }
};

/// None for the host.
template <>
struct Convert<Device> {
  static Ref to(Device device) { return to_python(device.is_host() ? std::nullopt : std::optional(device.index())); }
};

}  // namespace gradsync::python
