// Exposes C++ functions through Python's stable ABI: converts arguments, results and errors, and releases the GIL.
#pragma once

#include <Python.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <typeinfo>
#include <utility>
#include <vector>

#include <gradsync/error.hpp>

namespace gradsync::python {

/// Thrown when a call of Python's C API has failed and has set Python's error indicator.
struct ErrorAlreadySet {};

/// An owned reference. The GIL must be held while it is used or destroyed.
using Ref = std::unique_ptr<PyObject, void (*)(PyObject*)>;

/// Owns the new reference that a call of the C API has returned, or throws if the call failed.
inline Ref checked(PyObject* object) {
  if (object == nullptr) throw ErrorAlreadySet();
  return {object, Py_DecRef};
}

template <class T>
T checked_value(T value) {
  if (PyErr_Occurred() != nullptr) throw ErrorAlreadySet();
  return value;
}

/// Releases the GIL for a scope. A wait in the library may depend on a store or a log sink that is written in Python.
class GilRelease {
 public:
  GilRelease() = default;
  ~GilRelease() { PyEval_RestoreThread(state_); }
  GilRelease(const GilRelease&) = delete;
  GilRelease& operator=(const GilRelease&) = delete;

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

/// `Convert<T>::from` reads a Python object as a `T`, and `to` makes one. A class with no conversion of its own becomes
/// a *handle*: a capsule that owns the C++ object, and that can be closed before Python collects it.
template <class T>
struct Convert;

/// The contents of a handle. `value` is null once the handle is closed.
struct Box {
  std::shared_ptr<void> value;
  const std::type_info* type;

  static constexpr const char* kName = "gradsync handle";

  static Box& of(PyObject* capsule) { return *checked_value(static_cast<Box*>(PyCapsule_GetPointer(capsule, kName))); }

  void close() {
    std::shared_ptr<void> last = std::move(value);
    const GilRelease no_gil;
    last.reset();
  }
};

template <class T>
using Handle = std::shared_ptr<T>;

template <class T>
struct Convert<Handle<T>> {
  static Handle<T> from(PyObject* object) {
    const Box& box = Box::of(object);
    if (*box.type != typeid(T)) throw UsageError("this is another kind of handle");
    if (!box.value) throw UsageError("this object has been closed");
    return std::static_pointer_cast<T>(box.value);
  }
};

template <class T>
struct Convert {
  static Ref to(T value) {  // NOLINT(performance-unnecessary-value-param): some types can only be copied
    auto box = std::make_unique<Box>(std::make_shared<T>(std::move(value)), &typeid(T));
    Ref capsule = checked(PyCapsule_New(box.get(), Box::kName, [](PyObject* self) {
      std::unique_ptr<Box>(static_cast<Box*>(PyCapsule_GetPointer(self, Box::kName)))->close();
    }));
    std::ignore = box.release();
    return capsule;
  }
};

template <class T>
Ref to_python(T value) {  // NOLINT(performance-unnecessary-value-param)
  return Convert<T>::to(std::move(value));
}

template <>
struct Convert<bool> {
  static bool from(PyObject* object) { return checked_value(PyObject_IsTrue(object)) != 0; }
  static Ref to(bool value) { return checked(PyBool_FromLong(value ? 1 : 0)); }
};

template <class T>
  requires(std::is_integral_v<T> && !std::is_same_v<T, bool>)
struct Convert<T> {
  static T from(PyObject* object) {
    const long long value = checked_value(PyLong_AsLongLong(object));
    if (!std::in_range<T>(value)) throw UsageError(std::to_string(value) + " is out of range");
    return static_cast<T>(value);
  }
  static Ref to(T value) { return checked(PyLong_FromLongLong(static_cast<long long>(value))); }
};

/// Enumerations are passed as integers, whose range the library checks.
template <class T>
  requires std::is_enum_v<T>
struct Convert<T> {
  static T from(PyObject* object) { return static_cast<T>(Convert<std::underlying_type_t<T>>::from(object)); }
  static Ref to(T value) { return to_python(static_cast<int>(value)); }
};

template <>
struct Convert<double> {
  static double from(PyObject* object) { return checked_value(PyFloat_AsDouble(object)); }
  static Ref to(double value) { return checked(PyFloat_FromDouble(value)); }
};

/// Bytes that are not valid UTF-8, which a path may contain, are preserved in both directions.
template <>
struct Convert<std::string> {
  static std::string from(PyObject* object) {
    const Ref bytes = checked(PyUnicode_AsEncodedString(object, "utf-8", "surrogateescape"));
    return {PyBytes_AsString(bytes.get()), static_cast<std::size_t>(PyBytes_Size(bytes.get()))};
  }
  static Ref to(std::string_view text) {
    // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the size is passed too
    return checked(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "surrogateescape"));
  }
};

/// Binary data for Python, which gets a copy.
struct Bytes {
  std::string_view data;
};

template <>
struct Convert<Bytes> {
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the size is passed too
  static Ref to(Bytes bytes) { return checked(PyBytes_FromStringAndSize(bytes.data.data(), std::ssize(bytes.data))); }
};

template <class T>
struct Convert<std::optional<T>> {
  static std::optional<T> from(PyObject* object) {
    return object == Py_None ? std::nullopt : std::optional<T>(Convert<T>::from(object));
  }
  static Ref to(std::optional<T> value) { return value ? to_python(std::move(*value)) : checked(Py_NewRef(Py_None)); }
};

template <class T>
struct Convert<std::vector<T>> {
  static std::vector<T> from(PyObject* object) {
    const Ref items = checked(PySequence_Tuple(object));
    std::vector<T> values;
    values.reserve(static_cast<std::size_t>(PyTuple_Size(items.get())));
    for (Py_ssize_t i = 0; i < PyTuple_Size(items.get()); ++i)
      values.push_back(Convert<T>::from(PyTuple_GetItem(items.get(), i)));
    return values;
  }
  static Ref to(std::vector<T> values) {  // NOLINT(performance-unnecessary-value-param)
    Ref list = checked(PyList_New(0));
    for (T& value : values) checked_value(PyList_Append(list.get(), to_python(std::move(value)).get()));
    return list;
  }
};

template <class... Ts>
struct Convert<std::tuple<Ts...>> {
  static Ref to(std::tuple<Ts...> values) {
    return std::apply(
        [](Ts&... each) { return checked(PyTuple_Pack(sizeof...(Ts), to_python(std::move(each)).get()...)); }, values);
  }
};

/// Reads one field of a struct, which Python passes as an object with an attribute for each field.
template <class T>
void read(PyObject* object, const char* name, T& field) {
  field = Convert<T>::from(checked(PyObject_GetAttrString(object, name)).get());
}

/// Sets Python's error indicator from the C++ exception that is being handled.
void raise_current_exception() noexcept;

template <class Result, class... Arguments, std::size_t... Index>
Ref call_without_gil(Result (*function)(Arguments...), [[maybe_unused]] PyObject* const* given, Py_ssize_t count,
                     std::index_sequence<Index...> /*indices*/) {
  if (count != sizeof...(Arguments)) throw UsageError("the number of arguments is wrong");
  std::tuple<std::decay_t<Arguments>...> arguments{Convert<std::decay_t<Arguments>>::from(given[Index])...};
  const auto call = [&] {
    const GilRelease no_gil;
    return std::apply(function, arguments);
  };
  if constexpr (std::is_void_v<Result>) {
    call();
    return checked(Py_NewRef(Py_None));
  } else {
    return to_python(call());
  }
}

template <class Result, class... Arguments>
constexpr auto indices_of(Result (* /*function*/)(Arguments...)) {
  return std::index_sequence_for<Arguments...>();
}

/// Makes a function of the module from a lambda with no captures. The lambda runs with the GIL released.
template <class Lambda>
PyMethodDef define(const char* name, Lambda /*lambda*/) {
  const auto entry = [](PyObject* /*module*/, PyObject* const* given, Py_ssize_t count) -> PyObject* {
    try {
      return call_without_gil(+Lambda(), given, count, indices_of(+Lambda())).release();
    } catch (...) {
      raise_current_exception();
      return nullptr;
    }
  };
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(+entry)), METH_FASTCALL, nullptr};
}

/// A Python function that any thread may call, copy and destroy. What it raises is thrown as `std::runtime_error`.
class Callback {
 public:
  explicit Callback(PyObject* function);

  template <class... Arguments>
  std::optional<std::string> operator()(const Arguments&... arguments) const {
    const GilAcquire gil;
    try {
      const Ref result = checked(PyObject_CallFunctionObjArgs(function_.get(), to_python(arguments).get()..., nullptr));
      if (PyBytes_Check(result.get()) != 0)
        return std::string(PyBytes_AsString(result.get()), static_cast<std::size_t>(PyBytes_Size(result.get())));
      return PyUnicode_Check(result.get()) != 0 ? std::optional(Convert<std::string>::from(result.get()))
                                                : std::nullopt;
    } catch (const ErrorAlreadySet&) {
      throw_python_error();
    }
  }

  /// Disables all callbacks, because Python kills a thread that acquires the GIL during interpreter shutdown.
  static void stop_all();

 private:
  class GilAcquire {
   public:
    /// Throws after `stop_all`.
    GilAcquire();
    ~GilAcquire();
    GilAcquire(const GilAcquire&) = delete;
    GilAcquire& operator=(const GilAcquire&) = delete;

   private:
    PyGILState_STATE state_;
  };

  [[noreturn]] static void throw_python_error();

  std::shared_ptr<PyObject> function_;
};

template <>
struct Convert<Callback> {
  static Callback from(PyObject* object) { return Callback(object); }
};

std::vector<PyMethodDef> dlpack_functions();
std::vector<PyMethodDef> elastic_functions();
std::vector<PyMethodDef> group_functions();
std::vector<PyMethodDef> reducer_functions();

}  // namespace gradsync::python
