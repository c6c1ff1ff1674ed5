// Converts the options with which a group is made.
#pragma once

#include <gradsync/init.hpp>
#include <gradsync/nccl.hpp>

#include "tools/python/binding/python.hpp"

namespace gradsync::python {

/// A group for host memory takes its timeout and diagnostics from these options too. The device is a separate argument.
template <>
struct Convert<NcclOptions> {
  static NcclOptions from(PyObject* object) {
    NcclOptions options;
    std::int64_t timeout_ms = 0;
    std::optional<Callback> sink;
    read(object, "timeout_ms", timeout_ms);
    read(object, "check_operations", options.diagnostics.check_operations);
    read(object, "flight_record_folder", options.diagnostics.flight_record_folder);
    read(object, "log_sink", sink);
    read(object, "log_level", options.diagnostics.log_level);
    read(object, "min_ctas", options.min_ctas);
    read(object, "max_ctas", options.max_ctas);
    read(object, "max_kernel_blocks", options.max_kernel_blocks);
    read(object, "register_memory", options.register_memory);
    read(object, "blocking_launches", options.blocking_launches);
    read(object, "compare_collectives", options.compare_collectives);
    options.timeout = std::chrono::milliseconds(timeout_ms);
    if (sink) {
      options.diagnostics.log_sink = [call = *sink](LogLevel level, int rank, std::string_view line) {
        call(level, rank, std::string(line));
      };
    }
    return options;
  }
};

/// A store is a directory's path, or an object with the methods `set`, `get` and perhaps `set_if_absent`.
template <>
struct Convert<Store> {
  static Store from(PyObject* object) {
    if (PyUnicode_Check(object) != 0) return directory_store(Convert<std::string>::from(object));
    const auto method = [&](const char* name) { return Callback(checked(PyObject_GetAttrString(object, name)).get()); };
    Store store{method("set"), method("get")};
    if (PyObject_HasAttrString(object, "set_if_absent") == 0) return store;
    store.set_if_absent = [call = method("set_if_absent")](const std::string& key, const std::string& value) {
      if (const auto holds = call(key, value)) return *holds;
      throw std::runtime_error("`set_if_absent` must return the value that the key has");
    };
    return store;
  }
};

template <>
struct Convert<InitOptions> {
  static InitOptions from(PyObject* object) {
    InitOptions options;
    std::optional<int> device;
    std::optional<Store> store;
    read(object, "device", device);
    read(object, "options", options.nccl);
    read(object, "rank", options.rank);
    read(object, "size", options.size);
    read(object, "store", store);
    options.device = device ? Device::cuda(*device) : Device::host();
    options.timeout = options.nccl.timeout;
    options.diagnostics = options.nccl.diagnostics;
    options.store = store.value_or(Store{});
    return options;
  }
};

}  // namespace gradsync::python
