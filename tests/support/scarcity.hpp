// Scoped guards that make this process run out of memory or threads.
#pragma once

#include <gtest/gtest.h>
#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

#include <fstream>
#include <system_error>
#include <thread>

namespace gradsync::test {

/// Limits the address space to a little more than is in use.
class MemoryLimit {
 public:
  /// This leaves room for the stacks and heaps of a few new threads.
  static constexpr std::size_t kSpareBytes = std::size_t{320} << 20;
  static constexpr std::size_t kTooManyBytes = std::size_t{384} << 20;

  MemoryLimit() {
    std::size_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages;
    getrlimit(RLIMIT_AS, &before_);
    const rlimit tight{(pages * static_cast<std::size_t>(getpagesize())) + kSpareBytes, before_.rlim_max};
    EXPECT_EQ(setrlimit(RLIMIT_AS, &tight), 0);
  }
  ~MemoryLimit() { setrlimit(RLIMIT_AS, &before_); }
  MemoryLimit(const MemoryLimit&) = delete;
  MemoryLimit& operator=(const MemoryLimit&) = delete;

 private:
  rlimit before_{};
};

/// Makes starting a thread fail, by asking for a stack larger than the address space.
class NoMoreThreads {
 public:
  NoMoreThreads() {
    pthread_getattr_default_np(&attributes_);
    pthread_attr_getstacksize(&attributes_, &stack_bytes_);
    set_stack(std::size_t{1} << 60);
    EXPECT_THROW(std::jthread([] {}), std::system_error);
  }
  ~NoMoreThreads() {
    set_stack(stack_bytes_);
    pthread_attr_destroy(&attributes_);
  }
  NoMoreThreads(const NoMoreThreads&) = delete;
  NoMoreThreads& operator=(const NoMoreThreads&) = delete;

 private:
  void set_stack(std::size_t size_bytes) {
    pthread_attr_setstacksize(&attributes_, size_bytes);
    EXPECT_EQ(pthread_setattr_default_np(&attributes_), 0);
  }

  pthread_attr_t attributes_{};
  std::size_t stack_bytes_ = 0;
};

}  // namespace gradsync::test
