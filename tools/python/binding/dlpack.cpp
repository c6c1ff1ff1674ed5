#include "tools/python/binding/dlpack.hpp"

#include <algorithm>
#include <array>
#include <span>

namespace gradsync::python {
namespace {

// These structs mirror those of dlpack.h, whose binary layout has not changed since version 1.0.

struct DLDataType {
  std::uint8_t code;
  std::uint8_t bits;
  std::uint16_t lanes = 1;

  bool operator==(const DLDataType&) const = default;
};

struct DLTensor {
  void* data;
  std::int32_t device_type;
  std::int32_t device_id;
  std::int32_t ndim;
  DLDataType dtype;
  std::int64_t* shape;
  /// Strides count elements, and are null for row-major order.
  std::int64_t* strides;
  std::uint64_t offset_bytes;
};

struct DLManagedTensor {
  static constexpr const char* kName = "dltensor";
  DLTensor tensor;
  void* manager_ctx;
  void (*deleter)(DLManagedTensor*);
};

struct DLManagedTensorVersioned {
  static constexpr const char* kName = "dltensor_versioned";
  std::uint32_t major = 1;
  std::uint32_t minor = 0;
  void* manager_ctx;
  void (*deleter)(DLManagedTensorVersioned*);
  std::uint64_t flags = 0;
  DLTensor tensor;
};

constexpr std::int32_t kDLCPU = 1;
constexpr std::int32_t kDLCUDA = 2;
constexpr std::int32_t kDLCUDAHost = 3;
constexpr std::int32_t kDLCUDAManaged = 13;
/// Indexed by `DType`.
constexpr std::array<DLDataType, 8> kDataTypes{{{2, 64}, {2, 32}, {2, 16}, {4, 16}, {0, 64}, {0, 32}, {1, 8}, {0, 8}}};

Device device_of(const DLTensor& tensor) {
  if (tensor.device_type == kDLCPU || tensor.device_type == kDLCUDAHost) return Device::host();
  if (tensor.device_type == kDLCUDA || tensor.device_type == kDLCUDAManaged) return Device::cuda(tensor.device_id);
  throw UsageError("the tensor is on DLPack's device type " + std::to_string(tensor.device_type) +
                   ", and not on the host or CUDA");
}

Buffer read_capsule(PyObject* capsule, bool any_dtype) {
  const DLTensor& tensor =
      checked_value(static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule, DLManagedTensor::kName)))->tensor;
  std::int64_t count = 1;
  bool contiguous = true;
  for (std::int32_t axis = tensor.ndim; axis-- > 0; count *= tensor.shape[axis]) {
    contiguous = contiguous && (tensor.strides == nullptr || tensor.shape[axis] == 1 || tensor.strides[axis] == count);
  }
  if (!contiguous && count > 0)
    throw UsageError("the tensor is not contiguous; pass a contiguous copy, or a flat view of its memory");

  Buffer buffer{count == 0 ? nullptr : static_cast<std::byte*>(tensor.data) + tensor.offset_bytes,
                static_cast<std::size_t>(count), DType::u8, device_of(tensor)};
  if (const auto* known = std::ranges::find(kDataTypes, tensor.dtype); known != kDataTypes.end()) {
    buffer.dtype = static_cast<DType>(known - kDataTypes.begin());
  } else if (any_dtype && tensor.dtype.bits % 8 == 0) {
    buffer.count *= std::size_t{tensor.dtype.bits} / 8 * tensor.dtype.lanes;
  } else {
    static constexpr std::array kCodeNames{"int", "uint", "float", "handle", "bfloat", "complex", "bool"};
    throw UsageError(std::string("the tensor is ") +
                     (tensor.dtype.code < kCodeNames.size() ? kCodeNames.at(tensor.dtype.code) : "float") +
                     std::to_string(tensor.dtype.bits) + ", and not f64, f32, f16, bf16, i64, i32, u8 or i8");
  }
  return buffer;
}

/// Owns the memory, shape and strides that an exported DLPack tensor points to.
struct Exported {
  Allocation allocation;
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> strides;
  DLTensor tensor;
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
  const DLTensor tensor{static_cast<std::byte*>(allocation.data()) + offset_bytes,
                        device.is_host() ? kDLCPU : kDLCUDA,
                        device.index(),
                        static_cast<std::int32_t>(shape.size()),
                        kDataTypes.at(static_cast<std::size_t>(dtype)),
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
  managed->manager_ctx = context.get();
  managed->deleter = [](Managed* self) {
    delete static_cast<Exported*>(self->manager_ctx);
    delete self;
  };
  // A consumer that takes ownership renames the capsule, and then calls the deleter itself.
  Ref capsule = checked(PyCapsule_New(managed.get(), Managed::kName, [](PyObject* self) {
    if (PyCapsule_IsValid(self, Managed::kName) == 0) return;
    auto* unused = static_cast<Managed*>(PyCapsule_GetPointer(self, Managed::kName));
    unused->deleter(unused);
  }));
  std::ignore = context.release();
  std::ignore = managed.release();
  return capsule;
}

}  // namespace

template <>
struct Convert<Exported> {
  static Ref to(Exported exported) {
    return exported.versioned ? make_capsule<DLManagedTensorVersioned>(std::move(exported))
                              : make_capsule<DLManagedTensor>(std::move(exported));
  }
};

Buffer Convert<Buffer>::from(PyObject* capsule) { return read_capsule(capsule, false); }

RawBuffers Convert<RawBuffers>::from(PyObject* capsules) {
  const Ref items = checked(PySequence_Tuple(capsules));
  RawBuffers raw;
  for (Py_ssize_t i = 0; i < PyTuple_Size(items.get()); ++i)
    raw.buffers.push_back(read_capsule(PyTuple_GetItem(items.get(), i), true));
  return raw;
}

std::vector<PyMethodDef> dlpack_functions() {
  return {
      define("to_dlpack",
             [](const Handle<Allocation>& allocation, std::size_t offset_bytes, const std::vector<std::int64_t>& shape,
                DType dtype, bool versioned) { return describe(*allocation, offset_bytes, shape, dtype, versioned); }),
      define("allocation_info", [](const Handle<Allocation>& allocation) {
        return std::tuple(Gradient{allocation->data()}, allocation->size_bytes(), allocation->device());
      })};
}

}  // namespace gradsync::python
