// The extension module gradsync._core, which the package's classes wrap. _core.pyi declares its functions.
#include <atomic>
#include <thread>

#include "tools/python/binding/python.hpp"

namespace gradsync::python {
namespace {

std::atomic<bool> callbacks_stopped = false;
std::atomic<int> callbacks_running = 0;

template <class... Extra>
void raise_as(const char* type_name, const std::exception& error, Extra... extra) noexcept try {
  const Ref module = checked(PyImport_ImportModule("gradsync._errors"));
  const Ref type = checked(PyObject_GetAttrString(module.get(), type_name));
  PyErr_SetObject(type.get(), to_python(std::tuple(std::string(error.what()), std::move(extra)...)).get());
} catch (...) {
  if (PyErr_Occurred() == nullptr) PyErr_NoMemory();
}

PyObject* close_handle(PyObject* /*module*/, PyObject* handle) {
  try {
    Box::of(handle).close();
    return Py_NewRef(Py_None);
  } catch (const ErrorAlreadySet&) {
    return nullptr;
  }
}

PyModuleDef& module_definition() {
  static std::vector<PyMethodDef> functions{{"close", close_handle, METH_O, nullptr},
                                            define("stop_callbacks", [] { Callback::stop_all(); }),
                                            define("build", [] {
                                              return std::tuple(std::string(GRADSYNC_VERSION), GRADSYNC_HAS_MPI != 0,
                                                                GRADSYNC_HAS_NCCL != 0, GRADSYNC_HAS_UCX != 0);
                                            })};
  static PyModuleDef definition = [] {
    for (const auto& part : {dlpack_functions(), elastic_functions(), group_functions(), reducer_functions()}) {
      functions.insert(functions.end(), part.begin(), part.end());
    }
    functions.push_back({});
    return PyModuleDef{
        PyModuleDef_HEAD_INIT, "gradsync._core", nullptr, 0, functions.data(), nullptr, nullptr, nullptr, nullptr};
  }();
  return definition;
}

}  // namespace

void raise_current_exception() noexcept {
  try {
    throw;
  } catch (const ErrorAlreadySet&) {
    return;
  } catch (const TimeoutError& error) {
    raise_as("GroupTimeoutError", error, error.culprits());
  } catch (const GroupError& error) {
    raise_as("GroupError", error, error.culprits());
  } catch (const UsageError& error) {
    raise_as("UsageError", error);
  } catch (const FileError& error) {
    raise_as("FileError", error);
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    raise_as("Error", error);
  }
}

Callback::Callback(PyObject* function)
    : function_(Py_NewRef(function), [](PyObject* object) {
        try {
          const GilAcquire gil;
          Py_DecRef(object);
        } catch (const std::runtime_error&) {  // NOLINT(bugprone-empty-catch): the process is ending
        }
      }) {}

Callback::GilAcquire::GilAcquire() {
  ++callbacks_running;
  if (callbacks_stopped) {
    --callbacks_running;
    throw std::runtime_error("Python is shutting down");
  }
  state_ = PyGILState_Ensure();
}

Callback::GilAcquire::~GilAcquire() {
  PyGILState_Release(state_);
  --callbacks_running;
}

void Callback::stop_all() {
  callbacks_stopped = true;
  for (int waited_ms = 0; callbacks_running > 0 && waited_ms < 1000; ++waited_ms) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void Callback::throw_python_error() {
  PyObject* type = nullptr;
  PyObject* value = nullptr;
  PyObject* traceback = nullptr;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  const Ref text(PyObject_Repr(value), Py_DecRef);
  for (PyObject* part : {type, value, traceback}) Py_DecRef(part);
  const char* message = text ? PyUnicode_AsUTF8AndSize(text.get(), nullptr) : nullptr;
  PyErr_Clear();
  throw std::runtime_error(message != nullptr ? message : "a Python function raised an exception");
}

}  // namespace gradsync::python

// NOLINTNEXTLINE(bugprone-reserved-identifier, readability-identifier-naming): Python requires this name
PyMODINIT_FUNC PyInit__core() { return PyModuleDef_Init(&gradsync::python::module_definition()); }
