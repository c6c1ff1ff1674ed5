#pragma once

#include <elf.h>

#include <cstddef>
#include <functional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>

namespace gradsync::sim::pretend {

/// The library is there, but its calls cannot be redirected on this machine.
struct Unpatchable : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// A shared library that stays loaded, and whose calls can be sent elsewhere before any thread runs its code.
class SharedObject {
 public:
  /// Gives what takes the place of the function with this linker name, or null to leave it alone.
  using Replacement = std::function<void*(std::string_view name)>;

  explicit SharedObject(const std::string& path);
  ~SharedObject();
  SharedObject(const SharedObject&) = delete;
  SharedObject& operator=(const SharedObject&) = delete;

  /// Null if the library does not export it.
  [[nodiscard]] void* exported(const char* name) const;

  /// Overwrites the start of functions inside the library with a jump. Returns how many there were. Only the symbol
  /// table names these functions, so a stripped library has none.
  int redirect_functions(const Replacement& replacement);
  /// Redirects this library's calls to other libraries, by changing its global offset table.
  void redirect_imports(const Replacement& replacement);

 private:
  template <class Entry>
  [[nodiscard]] std::span<const Entry> entries_of(const Elf64_Shdr& section) const;
  [[nodiscard]] std::span<const Elf64_Shdr> sections() const;
  [[nodiscard]] std::string_view name_of(const Elf64_Sym& symbol, const Elf64_Shdr& table) const;

  void* handle_;
  /// Where the library is loaded.
  std::byte* base_ = nullptr;
  /// Its file, which has the sections that are not loaded.
  std::span<std::byte> file_;
};

}  // namespace gradsync::sim::pretend
