// Times a round trip of a host tensor between 2 ranks. usage: call_peer mpi|gradsync BYTES
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include <gradsync/rpc_mpi.hpp>

namespace {

namespace rpc = gradsync::rpc;
using Bytes = std::span<std::uint8_t>;

constexpr int kWarmUp = 50;
constexpr int kTrips = 500;

/// Allocates in huge pages, as the RPC agent does, because they speed up MPI's single-copy transfers. Never freed.
Bytes allocate(std::size_t size_bytes) {
  constexpr std::size_t kPageBytes = std::size_t{2} << 20;
  const std::size_t room_bytes = ((size_bytes / kPageBytes) + 1) * kPageBytes;
  void* data = std::aligned_alloc(kPageBytes, room_bytes);
  madvise(data, room_bytes, MADV_HUGEPAGE);
  return {static_cast<std::uint8_t*>(data), size_bytes};
}

void print_median(const std::function<void()>& trip) {
  std::vector<double> times_ms;
  for (int i = -kWarmUp; i < kTrips; ++i) {
    const auto start = std::chrono::steady_clock::now();
    trip();
    if (i >= 0)
      times_ms.push_back(std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count());
  }
  std::ranges::sort(times_ms);
  std::printf("{\"trip_ms\": %.5f}\n", times_ms[kTrips / 2]);
}

bool with_mpi(int rank, const Bytes& sent) {
  const Bytes received = allocate(sent.size());
  const auto size = static_cast<int>(sent.size());
  const auto send = [&](const Bytes& bytes) { MPI_Send(bytes.data(), size, MPI_BYTE, 1 - rank, 0, MPI_COMM_WORLD); };
  const auto receive = [&] {
    MPI_Recv(received.data(), size, MPI_BYTE, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  };
  if (rank == 0) print_median([&] { send(sent), receive(); });
  for (int i = 0; rank == 1 && i < kWarmUp + kTrips; ++i) receive(), send(received);
  return std::ranges::equal(received, sent);
}

bool with_gradsync(int rank, const Bytes& sent) {
  rpc::Agent agent = rpc::make_agent(MPI_COMM_WORLD);
  agent.handle("echo", [](rpc::Request request) { return rpc::Message{.tensors = std::move(request.tensors)}; });
  if (rank == 1) return true;
  rpc::Message request;
  if (!sent.empty())
    request.tensors.push_back({{sent.data(), sent.size(), gradsync::DType::u8}, std::make_shared<Bytes>(sent)});
  print_median([&] { agent.call(1, "echo", request); });
  const rpc::Message reply = agent.call(1, "echo", request);
  return sent.empty() ||
         std::equal(sent.begin(), sent.end(), static_cast<std::uint8_t*>(reply.tensors.at(0).buffer.data));
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  const bool bare = std::string(argv[1]) == "mpi";
  int provided = 0;
  int rank = 0;
  MPI_Init_thread(&argc, &argv, bare ? MPI_THREAD_SINGLE : MPI_THREAD_MULTIPLE, &provided);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  const Bytes sent = allocate(std::stoul(argv[2]));
  std::ranges::generate(sent, [next = 0]() mutable { return static_cast<std::uint8_t>(++next % 251); });
  const bool right = bare ? with_mpi(rank, sent) : with_gradsync(rank, sent);
  MPI_Finalize();
  return right ? 0 : 1;
}
