#pragma once

#include <elf.h>

#include <cstddef>
#include <functional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>

namespace gradsync::sim::simulated_host {

/// Thrown if the library was loaded but its calls cannot be redirected on this machine.
struct Unpatchable : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// A shared library that is never unloaded, and whose calls can be redirected before any thread runs its code.
class SharedObject {
 public:
  /// Returns the replacement for the function with this symbol name, or null to leave the function unchanged.
  using Replacement = std::function<void*(std::string_view name)>;

  explicit SharedObject(const std::string& path);
  ~SharedObject();
  SharedObject(const SharedObject&) = delete;
  SharedObject& operator=(const SharedObject&) = delete;

  /// Returns the address of an exported symbol, or null.
  [[nodiscard]] void* exported(const char* name) const;

  /// Overwrites the start of each replaced function with a jump, and returns how many it replaced. It finds the
  /// functions in the symbol table, so it replaces none in a stripped library.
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
  /// The mapped ELF file, which includes the sections that the loader does not load.
  std::span<std::byte> file_;
};

}  // namespace gradsync::sim::simulated_host
