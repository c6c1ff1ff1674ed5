// Streams as queues of tasks, which one thread runs in an order that is legal and otherwise unhelpful: a task lies
// idle for a seeded time unless the host asks after it, and of those that may run a seeded one does.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

namespace gradsync::sim {

struct Queue;

/// The end of the first `tasks` tasks of a stream. The default has been reached.
struct Point {
  std::shared_ptr<Queue> queue{};
  std::uint64_t tasks = 0;
};

/// Does some of a task without blocking, and returns whether that finished it.
using Step = std::function<bool()>;
/// For a step that did some work and is not finished, so that it is tried again soon.
void note_progress();

/// On the current device. A blocking stream is ordered both ways with that device's default stream.
cudaStream_t create_stream(bool blocking, int priority = 0);
/// Its tasks still run.
void destroy_stream(cudaStream_t stream);
int device_of(cudaStream_t stream);
/// It is only a hint, and the simulation takes none.
int priority_of(cudaStream_t stream);

/// Returns the task's end. It starts once the stream's earlier tasks have ended and `after` has been reached. Blocks
/// while the stream's queue is full, or another thread is blocked in that way on the same device.
Point enqueue(cudaStream_t stream, Step step, const Point& after = {});
Point enqueue_after_all(cudaStream_t stream, Step step, std::vector<Point> after);
/// Whether `enqueue` would return at once.
bool has_room(cudaStream_t stream);
/// Blocks while another thread waits for room on the current device, as it holds the driver's lock meanwhile.
void enter_driver();
Point end_of(cudaStream_t stream);

// Asking hurries the tasks that `point` depends on, and no others.
bool reached(const Point& point);
void await(const Point& point);
/// For a task whose effect the host polls in memory, without asking. It is hurried after a short seeded time.
void hurry_soon(const Point& point);

void synchronize_device(int device);

}  // namespace gradsync::sim
