#include "tools/python/binding/dlpack.hpp"

#include <algorithm>
#include <array>
#include <span>

namespace gradsync::python {
namespace {

// DLPack's binary layout, which has not changed since version 1.0.

struct Element {
  std::uint8_t kind;
  std::uint8_t bits;
  std::uint16_t lanes = 1;

  bool operator==(const Element&) const = default;
};

struct Tensor {
  void* data;
  std::int32_t device_kind;
  std::int32_t device_index;
  std::int32_t dimensions;
  Element element;
  std::int64_t* shape;
  /// In elements. Null for row-major order.
  std::int64_t* strides;
  std::uint64_t offset_bytes;
};

struct Unversioned {
  static constexpr const char* kName = "dltensor";
  Tensor tensor;
  void* context;
  void (*release)(Unversioned*);
};

struct Versioned {
  static constexpr const char* kName = "dltensor_versioned";
  std::uint32_t major = 1;
  std::uint32_t minor = 0;
  void* context;
  void (*release)(Versioned*);
  std::uint64_t flags = 0;
  Tensor tensor;
};

constexpr std::int32_t kOnHost = 1;
constexpr std::int32_t kOnCuda = 2;
constexpr std::int32_t kPinned = 3;
constexpr std::int32_t kManaged = 13;
/// In the order of `DType`.
constexpr std::array<Element, 7> kElements{{{2, 64}, {2, 32}, {2, 16}, {4, 16}, {0, 64}, {0, 32}, {1, 8}}};

Device device_of(const Tensor& tensor) {
  if (tensor.device_kind == kOnHost || tensor.device_kind == kPinned) return Device::host();
  if (tensor.device_kind == kOnCuda || tensor.device_kind == kManaged) return Device::cuda(tensor.device_index);
  throw UsageError("the tensor is on DLPack's device type " + std::to_string(tensor.device_kind) +
                   ", and not on the host or CUDA");
}

Buffer read_capsule(PyObject* capsule, bool any_type) {
  const Tensor& tensor =
      checked_value(static_cast<Unversioned*>(PyCapsule_GetPointer(capsule, Unversioned::kName)))->tensor;
  std::int64_t count = 1;
  bool in_a_row = true;
  for (std::int32_t axis = tensor.dimensions; axis-- > 0; count *= tensor.shape[axis]) {
    in_a_row = in_a_row && (tensor.strides == nullptr || tensor.shape[axis] == 1 || tensor.strides[axis] == count);
  }
  if (!in_a_row && count > 0) throw UsageError("the tensor is not contiguous");

  Buffer buffer{count == 0 ? nullptr : static_cast<std::byte*>(tensor.data) + tensor.offset_bytes,
                static_cast<std::size_t>(count), DType::u8, device_of(tensor)};
  if (const auto* known = std::ranges::find(kElements, tensor.element); known != kElements.end()) {
    buffer.dtype = static_cast<DType>(known - kElements.begin());
  } else if (any_type && tensor.element.bits % 8 == 0) {
    buffer.count *= std::size_t{tensor.element.bits} / 8 * tensor.element.lanes;
  } else {
    static constexpr std::array kKinds{"int", "uint", "float", "handle", "bfloat", "complex", "bool"};
    throw UsageError(std::string("the tensor is ") +
                     (tensor.element.kind < kKinds.size() ? kKinds.at(tensor.element.kind) : "float") +
                     std::to_string(tensor.element.bits) + ", and not f64, f32, f16, bf16, i64, i32 or u8");
  }
  return buffer;
}

/// A tensor that is handed out, with what keeps it valid.
struct Exported {
  Allocation allocation;
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> strides;
  Tensor tensor;
  bool versioned;
};

Exported describe(const Allocation& allocation, std::size_t offset_bytes, std::vector<std::int64_t> shape, DType dtype,
                  bool versioned) {
  const std::size_t size_bytes = element_count({.name = "the array", .shape = shape}) * size_of(dtype);
  if (offset_bytes > allocation.size_bytes() || size_bytes > allocation.size_bytes() - offset_bytes) {
    throw UsageError("the array does not fit its allocation");
  }
  std::vector<std::int64_t> strides(shape.size(), 1);
  for (std::size_t axis = shape.size(); axis-- > 1;)
    strides[axis - 1] = size_bytes == 0 ? 1 : strides[axis] * shape[axis];
  const Device device = allocation.device();
  const Tensor tensor{static_cast<std::byte*>(allocation.data()) + offset_bytes,
                      device.is_host() ? kOnHost : kOnCuda,
                      device.index(),
                      static_cast<std::int32_t>(shape.size()),
                      kElements.at(static_cast<std::size_t>(dtype)),
                      nullptr,
                      nullptr,
                      0};
  return {allocation, std::move(shape), std::move(strides), tensor, versioned};
}

template <class Managed>
Ref make_capsule(Exported exported) {
  auto context = std::make_unique<Exported>(std::move(exported));
  auto managed = std::make_unique<Managed>();
  managed->tensor = context->tensor;
  managed->tensor.shape = context->shape.data();
  managed->tensor.strides = context->strides.data();
  managed->context = context.get();
  managed->release = [](Managed* self) {
    delete static_cast<Exported*>(self->context);
    delete self;
  };
  // A consumer renames the capsule when it takes the tensor over.
  Ref capsule = checked(PyCapsule_New(managed.get(), Managed::kName, [](PyObject* dying) {
    if (PyCapsule_IsValid(dying, Managed::kName) == 0) return;
    auto* unused = static_cast<Managed*>(PyCapsule_GetPointer(dying, Managed::kName));
    unused->release(unused);
  }));
  std::ignore = context.release();
  std::ignore = managed.release();
  return capsule;
}

}  // namespace

template <>
struct Convert<Exported> {
  static Ref to(Exported exported) {
    return exported.versioned ? make_capsule<Versioned>(std::move(exported))
                              : make_capsule<Unversioned>(std::move(exported));
  }
};

Buffer Convert<Buffer>::from(PyObject* capsule) { return read_capsule(capsule, false); }

Movables Convert<Movables>::from(PyObject* capsules) {
  const Ref items = checked(PySequence_Tuple(capsules));
  Movables movables;
  for (Py_ssize_t i = 0; i < PyTuple_Size(items.get()); ++i)
    movables.buffers.push_back(read_capsule(PyTuple_GetItem(items.get(), i), true));
  return movables;
}

std::vector<PyMethodDef> dlpack_functions() {
  return {
      define("to_dlpack",
             [](const Handle<Allocation>& allocation, std::size_t offset_bytes, const std::vector<std::int64_t>& shape,
                DType dtype, bool versioned) { return describe(*allocation, offset_bytes, shape, dtype, versioned); }),
      define("allocation_place", [](const Handle<Allocation>& allocation) {
        return std::tuple(Gradient{allocation->data()}, allocation->size_bytes(), allocation->device());
      })};
}

}  // namespace gradsync::python
