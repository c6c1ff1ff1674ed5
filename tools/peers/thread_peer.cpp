// The least that a non-blocking NCCL communicator adds to a launch: it starts a thread, which the caller polls and then
// joins. Prints JSON: the median in microseconds.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <thread>
#include <vector>

int main() {
  std::vector<double> times(2001);
  for (double& time : times) {
    std::atomic<bool> launched = false;
    const auto start = std::chrono::steady_clock::now();
    std::thread thread([&] { launched = true; });
    while (!launched) std::this_thread::yield();
    thread.join();
    time = std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
  }
  std::ranges::sort(times);
  std::printf("{\"thread_us\": %.1f}\n", times[times.size() / 2]);
}
