#include <mpi.h>

#include <climits>

#include "tools/cli/bench/vendor.hpp"

namespace gradsync::cli {
namespace {

MPI_Datatype mpi_type(DType dtype) {
  if (size_of(dtype) == 2) return MPI_UINT16_T;
  return dtype == DType::f64 ? MPI_DOUBLE : MPI_FLOAT;
}

template <class T>
void divide(const Buffer& buffer, int ranks) {
  const T factor = 1 / static_cast<T>(ranks);
  for (T& element : std::span(static_cast<T*>(buffer.data), buffer.count)) element *= factor;
}

// MPI's default handler ends the job at an error, so there is no status to check.
class MpiVendor final : public Vendor {
 public:
  MpiVendor() { MPI_Comm_size(MPI_COMM_WORLD, &ranks_); }

  [[nodiscard]] const char* name_of(Collective collective) const override {
    static constexpr std::array kNames{"MPI_Allreduce", "MPI_Reduce_scatter_block", "MPI_Allgather", "MPI_Bcast",
                                       "MPI_Barrier"};
    return kNames.at(static_cast<std::size_t>(collective));
  }

  [[nodiscard]] bool supports(Collective collective, const Buffer& buffer) const override {
    return buffer.count <= INT_MAX && (collective > Collective::reduce_scatter || size_of(buffer.dtype) > 2);
  }

  void run(Collective collective, const Buffer& input, const Buffer& output) override {
    MPI_Datatype type = mpi_type(output.dtype);
    const int count = static_cast<int>(collective == Collective::allgather ? input.count : output.count);
    switch (collective) {
      case Collective::allreduce: MPI_Allreduce(MPI_IN_PLACE, output.data, count, type, MPI_SUM, MPI_COMM_WORLD); break;
      case Collective::reduce_scatter:
        MPI_Reduce_scatter_block(input.data, output.data, count, type, MPI_SUM, MPI_COMM_WORLD);
        break;
      case Collective::allgather:
        MPI_Allgather(input.data, count, type, output.data, count, type, MPI_COMM_WORLD);
        break;
      case Collective::broadcast: MPI_Bcast(output.data, count, type, 0, MPI_COMM_WORLD); break;
      case Collective::barrier: MPI_Barrier(MPI_COMM_WORLD); break;
    }
  }

  void start_average(std::span<const Buffer> gradients) override {
    for (const Buffer& gradient : gradients) {
      run(Collective::allreduce, gradient, gradient);
      gradient.dtype == DType::f64 ? divide<double>(gradient, ranks_) : divide<float>(gradient, ranks_);
    }
  }

  void join() override {}

 private:
  int ranks_ = 0;
};

}  // namespace

std::unique_ptr<Vendor> make_mpi_vendor() { return std::make_unique<MpiVendor>(); }

}  // namespace gradsync::cli
