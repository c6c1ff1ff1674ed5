#include <nccl.h>

#include <exception>

#include "comm/nccl/loader.hpp"
#include "tools/cli/bench/vendor.hpp"
#include "tools/cli/common/cuda_check.hpp"

namespace gradsync::cli {
namespace {

using detail::nccl::api;

void check_nccl(ncclResult_t status, const char* call) {
  if (status != ncclSuccess) throw std::runtime_error(std::string(call) + ": " + api().ncclGetErrorString(status));
}

ncclDataType_t nccl_type(DType dtype) {
  static constexpr std::array kTypes{ncclFloat64, ncclFloat32, ncclFloat16, ncclBfloat16};
  return kTypes.at(static_cast<std::size_t>(dtype));
}

class NcclVendor final : public Vendor {
 public:
  NcclVendor(const ProcessGroup& group, const Memory& memory)
      : memory_(memory), scratch_(memory.allocate(sizeof(ncclUniqueId))) {
    ncclUniqueId id{};
    if (group.rank() == 0) check_nccl(api().ncclGetUniqueId(&id), "ncclGetUniqueId");
    memory.copy(scratch_.get(), &id, sizeof(id));
    group.broadcast(Buffer{scratch_.get(), sizeof(id), DType::u8, memory.device()}, 0).synchronize();
    memory.copy(&id, scratch_.get(), sizeof(id));
    memory.wait();
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    check_nccl(api().ncclCommInitRankConfig(&communicator_, group.size(), id, group.rank(), &config),
               "ncclCommInitRank");
    check(cudaStreamCreateWithFlags(&side_, cudaStreamNonBlocking), "cudaStreamCreateWithFlags");
    check(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "cudaEventCreateWithFlags");
  }

  ~NcclVendor() override {
    std::uncaught_exceptions() > 0 ? api().ncclCommAbort(communicator_) : api().ncclCommDestroy(communicator_);
    cudaEventDestroy(event_);
    cudaStreamDestroy(side_);
  }
  NcclVendor(const NcclVendor&) = delete;
  NcclVendor& operator=(const NcclVendor&) = delete;

  [[nodiscard]] const char* name_of(Collective collective) const override {
    static constexpr std::array kNames{"ncclAllReduce", "ncclReduceScatter", "ncclAllGather", "ncclBroadcast",
                                       "ncclAllReduce of one element, awaited"};
    return kNames.at(static_cast<std::size_t>(collective));
  }

  [[nodiscard]] bool supports(Collective /*collective*/, const Buffer& /*buffer*/) const override { return true; }

  void run(Collective collective, const Buffer& input, const Buffer& output) override {
    check_nccl(issue(collective, input, output), name_of(collective));
    if (collective == Collective::barrier) memory_.wait();
  }

  void start_average(std::span<const Buffer> gradients) override {
    make_stream_wait(side_, native(memory_.stream()));
    check_nccl(api().ncclGroupStart(), "ncclGroupStart");
    for (const Buffer& gradient : gradients) {
      if (gradient.count == 0) continue;
      check_nccl(api().ncclAllReduce(gradient.data, gradient.data, gradient.count, nccl_type(gradient.dtype), ncclAvg,
                                     communicator_, side_),
                 "ncclAllReduce");
    }
    check_nccl(api().ncclGroupEnd(), "ncclGroupEnd");
  }

  void join() override { make_stream_wait(native(memory_.stream()), side_); }

 private:
  void make_stream_wait(cudaStream_t later, cudaStream_t earlier) const {
    check(cudaEventRecord(event_, earlier), "cudaEventRecord");
    check(cudaStreamWaitEvent(later, event_, 0), "cudaStreamWaitEvent");
  }

  [[nodiscard]] ncclResult_t issue(Collective collective, const Buffer& input, const Buffer& output) const {
    const ncclDataType_t type = nccl_type(output.dtype);
    cudaStream_t stream = native(memory_.stream());
    switch (collective) {
      case Collective::allreduce:
        return api().ncclAllReduce(output.data, output.data, output.count, type, ncclSum, communicator_, stream);
      case Collective::reduce_scatter:
        return api().ncclReduceScatter(input.data, output.data, output.count, type, ncclSum, communicator_, stream);
      case Collective::allgather:
        return api().ncclAllGather(input.data, output.data, input.count, type, communicator_, stream);
      case Collective::broadcast:
        return api().ncclBroadcast(output.data, output.data, output.count, type, 0, communicator_, stream);
      default: return api().ncclAllReduce(scratch_.get(), scratch_.get(), 1, ncclInt32, ncclSum, communicator_, stream);
    }
  }

  const Memory& memory_;
  std::shared_ptr<std::byte> scratch_;
  ncclComm_t communicator_ = nullptr;
  cudaStream_t side_ = nullptr;
  cudaEvent_t event_ = nullptr;
};

}  // namespace

std::unique_ptr<Vendor> make_nccl_vendor(const ProcessGroup& group, const Memory& memory) {
  return std::make_unique<NcclVendor>(group, memory);
}

}  // namespace gradsync::cli
