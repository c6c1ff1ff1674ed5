#include "comm/host/shm/fork_guard.hpp"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <string_view>
#include <system_error>
#include <tuple>
#include <utility>
#include <vector>

namespace gradsync::detail::host {
namespace {

class GuardedMappings {
 public:
  /// It is never destroyed, because an allocation may be a static too.
  static GuardedMappings& get() {
    static auto* const mappings = new GuardedMappings;
    return *mappings;
  }

  // The list is sorted by size, so that a fork copies as many mappings as its budget allows.
  void add(std::span<std::byte> whole, std::span<std::byte> user_part) {
    const std::lock_guard lock(mutex_);
    const auto larger = [&](const Mapping& other) { return other.user_part.size() > user_part.size(); };
    mappings_.insert(std::ranges::find_if(mappings_, larger), {whole, user_part});
  }

  void remove(const std::byte* start) {
    const std::lock_guard lock(mutex_);
    std::erase_if(mappings_, [&](const Mapping& mapping) { return mapping.whole.data() == start; });
  }

 private:
  struct Mapping {
    std::span<std::byte> whole;
    std::span<std::byte> user_part;
    /// During a fork, this is a private copy of `user_part`.
    void* copy = nullptr;
  };

  GuardedMappings() {
    const int error = pthread_atfork([] { get().before_fork(); }, [] { get().in_parent(); }, [] { get().in_child(); });
    if (error != 0) throw std::system_error(error, std::generic_category(), "pthread_atfork");
  }

  // The parent makes the copies, because it goes on writing as soon as the child exists.
  void before_fork() noexcept {
    mutex_.lock();
    std::size_t left_bytes = replaced_ ? 0 : ForkGuard::kMostCopiedBytes;
    for (Mapping& mapping : mappings_) {
      const std::size_t size_bytes = mapping.user_part.size();
      if (size_bytes == 0 || size_bytes > left_bytes) continue;
      void* copy = mmap(nullptr, size_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
      if (copy == MAP_FAILED) continue;
      mapping.copy = std::memcpy(copy, mapping.user_part.data(), size_bytes);
      left_bytes -= size_bytes;
    }
  }

  void in_parent() noexcept {
    for (Mapping& mapping : mappings_) {
      if (void* copy = std::exchange(mapping.copy, nullptr)) munmap(copy, mapping.user_part.size());
    }
    mutex_.unlock();
  }

  // MADV_DONTFORK would leave a hole, which the child's later allocations could fill under a stale pointer.
  void in_child() noexcept {
    if (!mappings_.empty() && !std::exchange(replaced_, true)) {
      bool all_copied = true;
      for (Mapping& mapping : mappings_) all_copied = replace(mapping) && all_copied;
      if (!all_copied) explain_faults();
    }
    mutex_.unlock();
  }

  /// Returns whether the caller's part is still accessible.
  static bool replace(Mapping& mapping) noexcept {
    constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED;
    if (mmap(mapping.whole.data(), mapping.whole.size(), PROT_NONE, kFlags, -1, 0) == MAP_FAILED) {
      print_error("gradsync: a forked child cannot be separated from its parent's shared memory\n");
      std::abort();
    }
    void* copy = std::exchange(mapping.copy, nullptr);
    const std::size_t size_bytes = mapping.user_part.size();
    if (copy == nullptr) return size_bytes == 0;
    // An MPI may have loaded UCX, whose replacement for mremap ignores the last argument.
    return syscall(SYS_mremap, copy, size_bytes, size_bytes, MREMAP_MAYMOVE | MREMAP_FIXED, mapping.user_part.data()) !=
           -1;
  }

  void explain_faults() noexcept {
    struct sigaction action{};
    action.sa_sigaction = [](int number, siginfo_t* fault, void* context) { get().on_fault(number, fault, context); };
    action.sa_flags = SA_SIGINFO | SA_ONSTACK;
    sigaction(SIGSEGV, &action, &earlier_action_);
  }

  // A signal handler can take no lock.
  void on_fault(int number, siginfo_t* fault, void* context) noexcept {
    const auto is_hit = [address = reinterpret_cast<std::uintptr_t>(fault->si_addr)](const Mapping& mapping) {
      return address - reinterpret_cast<std::uintptr_t>(mapping.whole.data()) < mapping.whole.size();
    };
    if (std::ranges::any_of(mappings_, is_hit)) {
      print_error(
          "gradsync: a forked child has touched gradients or memory from `allocate`, which the ranks share and which "
          "was too large to copy at the fork. Copy what the child needs before forking.\n");
      std::ignore = std::signal(number, SIG_DFL);
    } else if ((earlier_action_.sa_flags & SA_SIGINFO) != 0) {
      return earlier_action_.sa_sigaction(number, fault, context);
    } else {
      sigaction(number, &earlier_action_, nullptr);
    }
    std::ignore = std::raise(number);
  }

  static void print_error(std::string_view line) noexcept {
    std::ignore = write(STDERR_FILENO, line.data(), line.size());
  }

  std::mutex mutex_;
  std::vector<Mapping> mappings_;
  /// Whether this process is a forked child that has already replaced the shared mappings.
  bool replaced_ = false;
  struct sigaction earlier_action_{};
};

}  // namespace

ForkGuard::ForkGuard(std::span<std::byte> mapping, std::span<std::byte> user_part) : start_(mapping.data()) {
  GuardedMappings::get().add(mapping, user_part);
}

ForkGuard::~ForkGuard() { GuardedMappings::get().remove(start_); }

}  // namespace gradsync::detail::host
