#include "tests/comm/rpc/workers.hpp"

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "comm/rpc/core.hpp"
#include "tests/harness/setups.hpp"
#if GRADSYNC_HAS_CUDA
#include "comm/device/cuda/kernel_calls.hpp"
#endif

namespace gradsync::test {
namespace {

class Operation final : public autograd::Node {
 public:
  Operation(std::string name, std::vector<autograd::Edge> inputs, Device device,
            std::function<Gradients(const Tensor&)> backward_function)
      : Node(std::move(name), std::move(inputs), {.device = device}),
        backward_function_(std::move(backward_function)) {}
  Gradients backward(Gradients outputs) override { return backward_function_(outputs.at(0).value_or(Tensor())); }

 private:
  std::function<Gradients(const Tensor&)> backward_function_;
};

/// Copies on the device's current stream, and waits for the copy.
void copy_bytes(void* to, const void* from, std::size_t size_bytes, Device device) {
  if (size_bytes == 0) return;
  if (device.is_host()) std::memcpy(to, from, size_bytes);
#if GRADSYNC_HAS_CUDA
  if (device.is_host()) return;
  const detail::cuda::DeviceScope scope(device);
  cudaStream_t stream = detail::cuda::native(current_stream(device));
  detail::cuda::check(cudaMemcpyAsync(to, from, size_bytes, cudaMemcpyDefault, stream), "cudaMemcpyAsync");
  detail::cuda::check(cudaStreamSynchronize(stream), "cudaStreamSynchronize");
#endif
}

}  // namespace

bool eventually(const std::function<bool()>& ready) {
  return detail::poll_until(detail::Clock::now() + 20s, std::cref(ready));
}

Message echo(const Request& request) { return {request.bytes, request.tensors}; }

pid_t pid_of(int rank) { return std::stoi(world::gather(std::to_string(getpid())).at(static_cast<std::size_t>(rank))); }

bool is_stopped(pid_t process) {
  const std::filesystem::directory_iterator threads("/proc/" + std::to_string(process) + "/task");
  return std::all_of(begin(threads), end(threads), [](const std::filesystem::directory_entry& thread) {
    std::string status;
    std::getline(std::ifstream(thread.path() / "stat"), status);
    return status.find(") T ") != std::string::npos;
  });
}

std::vector<bool> runnable_placements(std::initializer_list<bool> on_device) {
  std::vector<bool> usable;
  for (const bool placement : on_device) {
    if (can_run({.name = "device", .on_device = placement})) usable.push_back(placement);
  }
  return usable;
}

void Workers::SetUp() {
  ASSERT_EQ(world::size(), 3);
  machine(device_);
  open({.timeout = 60s});
}

void Workers::TearDown() {
  engine_.reset();
  agent_.reset();
  while (!machines_.empty()) machines_.pop_back();
}

void Workers::open(rpc::AgentOptions options) {
  engine_.reset();
  agent_.reset();
  world::barrier();
  options.name = "w" + std::to_string(rank_);
  agent_ = std::make_unique<rpc::Agent>(rpc::make_agent(MPI_COMM_WORLD, options));
  engine_ = std::make_unique<autograd::Engine>(*agent_);
  agent_->handle("echo", echo);
  for (int worker = 0; worker < world::size(); ++worker) agent_->map_devices(worker, {{device_, device_of(worker)}});
}

void Workers::run_on_rank_0(const std::function<void()>& script) {
  if (rank_ == 0) script();
  agent().shutdown();
}

Device Workers::device_of(int rank) {
  return GetParam() ? Device::cuda(rank % std::max(device_count(), 1)) : Device::host();
}

Machine& Workers::machine(Device device) {
  const auto found = std::ranges::find(machines_, device, &std::pair<Device, Machine>::first);
  return found != machines_.end() ? found->second : machines_.emplace_back(device, device).second;
}

Tensor Workers::tensor(const Values& values, std::optional<Device> device, DType dtype) {
  Tensor made = agent().allocate(values.size(), dtype, device.value_or(device_));
  const std::vector<std::byte> bytes = encode(values, dtype);
  copy_bytes(made.buffer.data, bytes.data(), bytes.size(), made.buffer.device);
  return made;
}

Tensor Workers::parameter(const Values& values, std::optional<Device> device) {
  Tensor made = tensor(values, device);
  made.edge = autograd::leaf("parameter", made.buffer.device);
  return made;
}

Values Workers::read(const Tensor& tensor) {
  std::vector<std::byte> bytes(tensor.buffer.count * size_of(tensor.buffer.dtype));
  copy_bytes(bytes.data(), tensor.buffer.data, bytes.size(), tensor.buffer.device);
  return decode(bytes, tensor.buffer.dtype);
}

Values Workers::gradient_of(const Tensor& parameter) {
  const auto gradient = engine().gradient(engine().current().value_or(0), parameter.edge);
  EXPECT_TRUE(!gradient || gradient->buffer.device == parameter.buffer.device);
  return gradient ? read(*gradient) : Values();
}

void Workers::serve_gradient(const Tensor& parameter) {
  agent().handle("gradient", [this, parameter](const Request&) {
    const std::vector<std::byte> bytes = encode(gradient_of(parameter), DType::f64);
    return Message{std::string(reinterpret_cast<const char*>(bytes.data()), bytes.size())};
  });
}

Values Workers::gradient_on(int worker) {
  const std::string bytes = agent().call(worker, "gradient").bytes;
  return decode(std::as_bytes(std::span(bytes)), DType::f64);
}

Tensor Workers::scaled(const Tensor& x, double factor) {
  const Buffer& from = x.buffer;
  if (from.device.is_host()) {
    Values values = read(x);
    for (double& value : values) value *= factor;
    return tensor(values, from.device);
  }
  Tensor y = agent().allocate(from.count, from.dtype, from.device);
#if GRADSYNC_HAS_CUDA
  // The kernel is queued and not waited for, as a framework's would be.
  const detail::cuda::DeviceScope scope(from.device);
  const kernels::Segment segment{from.data, y.buffer.data, from.count};
  const kernels::Queue queue{detail::cuda::native(current_stream(from.device))};
  detail::cuda::check(kernels::copy_segments({&segment, 1}, {.scale = factor}, queue), "scaling");
#endif
  return y;
}

Tensor Workers::scale(const Tensor& x, double factor, std::function<void()> in_backward) {
  const auto backward_function = [this, factor, first = std::move(in_backward)](const Tensor& gradient) {
    if (first) first();
    return Gradients{scaled(gradient, factor)};
  };
  Tensor y = scaled(x, factor);
  y.edge = {std::make_shared<Operation>("scale", std::vector{x.edge}, x.buffer.device, backward_function)};
  return y;
}

Tensor Workers::add(const Tensor& a, const Tensor& b) {
  Values sum = read(a);
  std::ranges::transform(sum, read(b), sum.begin(), std::plus());
  Tensor y = tensor(sum, a.buffer.device);
  const auto backward_function = [](const Tensor& gradient) { return Gradients{gradient, gradient}; };
  y.edge = {std::make_shared<Operation>("add", std::vector{a.edge, b.edge}, a.buffer.device, backward_function)};
  return y;
}

Tensor Workers::remote(int worker, std::string_view handler, std::optional<Tensor> x) {
  Message request;
  if (x) request.tensors.push_back(std::move(*x));
  return agent().call(worker, handler, request).tensors.at(0);
}

void Workers::backward(const Context& context, const Tensor& root, double seed,
                       const autograd::BackwardOptions& options) {
  autograd::backward(context, {{root, tensor(Values(root.buffer.count, seed), root.buffer.device)}}, options);
}

}  // namespace gradsync::test
