// Models CUDA streams as queues of tasks, which one thread runs in an order that is legal but chosen to expose missing
// waits. Each task is delayed by a random time unless the host is waiting for it, and the next task is picked at random
// from those that may run. The legacy default stream and the limited launch queue are modelled. Stream priorities, and
// kernels that compete for the device, are not.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

namespace gradsync::sim {

struct Queue;

/// The position after the first `tasks` tasks of a stream. A default-constructed point counts as already reached.
struct Point {
  std::shared_ptr<Queue> queue{};
  std::uint64_t tasks = 0;
};

/// Does part of a task's work without blocking, and returns whether the task has finished.
using Step = std::function<bool()>;
/// A step calls this if it did some work but has not finished, so that it is retried soon.
void note_progress();

/// Creates a stream on the current device. A blocking stream synchronises with that device's legacy default stream.
cudaStream_t create_stream(bool blocking, int priority = 0);
/// Tasks that are already on the stream still run.
void destroy_stream(cudaStream_t stream);
int device_of(cudaStream_t stream);
/// Returns the priority that the stream was created with. The scheduler ignores it.
int priority_of(cudaStream_t stream);

/// Enqueues a task and returns the point after it. The task starts once the stream's earlier tasks have finished and
/// `after` has been reached. The call blocks while the stream's queue is full, or while another thread is blocked on a
/// full queue of the same device.
Point enqueue(cudaStream_t stream, Step step, const Point& after = {});
Point enqueue_after_all(cudaStream_t stream, Step step, std::vector<Point> after);
/// Whether `enqueue` would return at once.
bool has_room(cudaStream_t stream);
/// Blocks while another thread waits on a full queue of the current device, because in CUDA that thread holds the
/// driver's lock.
void enter_driver();
Point end_of(cudaStream_t stream);

// Both of these cancel the delays of the tasks that `point` depends on, and of no others.
bool reached(const Point& point);
void await(const Point& point);
/// Cancels those delays after a short random time. Use it for a task whose result the host polls in memory, because the
/// scheduler cannot see that the host is waiting.
void hurry_soon(const Point& point);

void synchronize_device(int device);

}  // namespace gradsync::sim
