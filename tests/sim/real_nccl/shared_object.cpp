#include "tests/sim/real_nccl/shared_object.hpp"

#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cstdint>
#include <cstring>
#include <filesystem>

namespace gradsync::sim::simulated_host {
namespace {

/// Encodes `movabs r11, target; jmp r11`. The x86-64 calling convention passes no argument in r11.
std::array<std::uint8_t, 13> jump_to(void* target) {
  std::array<std::uint8_t, 13> code{0x49, 0xBB, 0, 0, 0, 0, 0, 0, 0, 0, 0x41, 0xFF, 0xE3};
  std::memcpy(&code[2], static_cast<const void*>(&target), sizeof(target));
  return code;
}

void protect(std::byte* start, std::size_t size_bytes, int protection) {
  const std::size_t into_page = reinterpret_cast<std::uintptr_t>(start) % static_cast<std::size_t>(getpagesize());
  if (mprotect(start - into_page, into_page + size_bytes, protection) != 0) {
    throw Unpatchable("this system does not let a process change its code");
  }
}

}  // namespace

SharedObject::SharedObject(const std::string& path) : handle_(dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) {
  link_map* loaded = nullptr;
  if (handle_ == nullptr || dlinfo(handle_, RTLD_DI_LINKMAP, static_cast<void*>(&loaded)) != 0) {
    throw std::runtime_error(dlerror());
  }
  base_ = reinterpret_cast<std::byte*>(loaded->l_addr);  // NOLINT(performance-no-int-to-ptr)
  const std::size_t size_bytes = std::filesystem::file_size(loaded->l_name);
  const int file = open(loaded->l_name, O_RDONLY | O_CLOEXEC);
  void* const mapped = mmap(nullptr, size_bytes, PROT_READ, MAP_PRIVATE, file, 0);
  close(file);
  if (mapped == MAP_FAILED) throw std::runtime_error("cannot read " + path);
  file_ = {static_cast<std::byte*>(mapped), size_bytes};
}

SharedObject::~SharedObject() { munmap(file_.data(), file_.size()); }

void* SharedObject::exported(const char* name) const { return dlsym(handle_, name); }

std::span<const Elf64_Shdr> SharedObject::sections() const {
  const auto& header = *reinterpret_cast<const Elf64_Ehdr*>(file_.data());
  if (header.e_machine != EM_X86_64) throw Unpatchable("this machine is not x86-64");
  return {reinterpret_cast<const Elf64_Shdr*>(file_.data() + header.e_shoff), header.e_shnum};
}

template <class Entry>
std::span<const Entry> SharedObject::entries_of(const Elf64_Shdr& section) const {
  return {reinterpret_cast<const Entry*>(file_.data() + section.sh_offset), section.sh_size / sizeof(Entry)};
}

std::string_view SharedObject::name_of(const Elf64_Sym& symbol, const Elf64_Shdr& table) const {
  return &entries_of<char>(sections()[table.sh_link])[symbol.st_name];
}

int SharedObject::redirect_functions(const Replacement& replacement) {
  int redirected = 0;
  for (const Elf64_Shdr& table : sections()) {
    if (table.sh_type != SHT_SYMTAB) continue;
    for (const Elf64_Sym& symbol : entries_of<Elf64_Sym>(table)) {
      if (ELF64_ST_TYPE(symbol.st_info) != STT_FUNC || symbol.st_size < jump_to(nullptr).size()) continue;
      void* const target = replacement(name_of(symbol, table));
      if (target == nullptr) continue;
      const auto jump = jump_to(target);
      protect(base_ + symbol.st_value, jump.size(), PROT_READ | PROT_WRITE);
      std::memcpy(base_ + symbol.st_value, jump.data(), jump.size());
      protect(base_ + symbol.st_value, jump.size(), PROT_READ | PROT_EXEC);
      ++redirected;
    }
  }
  return redirected;
}

void SharedObject::redirect_imports(const Replacement& replacement) {
  for (const Elf64_Shdr& section : sections()) {
    if (section.sh_type != SHT_RELA) continue;
    const Elf64_Shdr& table = sections()[section.sh_link];
    for (const Elf64_Rela& relocation : entries_of<Elf64_Rela>(section)) {
      const auto type = ELF64_R_TYPE(relocation.r_info);
      if (type != R_X86_64_JUMP_SLOT && type != R_X86_64_GLOB_DAT) continue;
      void* const target = replacement(name_of(entries_of<Elf64_Sym>(table)[ELF64_R_SYM(relocation.r_info)], table));
      if (target == nullptr) continue;
      protect(base_ + relocation.r_offset, sizeof(target), PROT_READ | PROT_WRITE);
      *reinterpret_cast<void**>(base_ + relocation.r_offset) = target;
    }
  }
}

}  // namespace gradsync::sim::simulated_host
