#include "comm/nccl/launch_queue.hpp"

#include "comm/base/hash.hpp"

namespace gradsync::detail::nccl {

LaunchQueue::LaunchQueue(Context context, std::shared_ptr<Communicator> communicator, const Tuning& tuning)
    : context_(std::move(context)),
      tuning_(tuning),
      communicator_(std::move(communicator)),
      signals_(cuda::allocate_pinned(sizeof(kernels::Signals), context_.device, context_.timeout)),
      launcher_(std::make_shared<Launcher>(context_, communicator_, signals_, tuning, false)),
      watchdog_(context_, communicator_, signals_, [launcher = launcher_] {
        try {
          return launcher->idle();
        } catch (const std::runtime_error&) {
          return true;  // A device with an error runs nothing more.
        }
      }) {}

LaunchQueue::~LaunchQueue() {
  watchdog_.quiesce();
  watchdog_.stop();
  if (!in_live_graph_) shut_down();
  if (context_.failure->memory_at_risk()) keep_forever(launcher_);
}

std::shared_ptr<Graphs> LaunchQueue::make_graphs() const {
  const cuda::OutsideCapture outside;
  return std::make_shared<Graphs>(context_, communicator_, signals_, tuning_);
}

Ticket LaunchQueue::launch(const Operation& operation, const Signature& signature, bool from_user, Graphs* graphs,
                           int comm_id, const Label& label) {
  std::uint64_t& history = histories_.at(operation.captured ? 1 : 0);
  if (is_collective(signature.kind)) history = mix(history, comm_id, label.index, signature.digest, operation.captured);
  const bool compared = operation.is<op::Barrier>() || (from_user && agreement.compares_collectives);
  const bool confirms = agreement.compares_collectives || agreement.lacks_side_channel;
  const Launcher::Options options{
      .avoid_avg = agreement.avoid_avg,
      .compared = compared && context_.size > 1 ? &signature : nullptr,
      .confirmed = from_user && confirms && signature.kind != Kind::local && context_.size > 1,
      .history = signature.kind == Kind::token ? std::exchange(history, 0) : 0,
      // On a window, NCCL blocks the host for a collective that has no symmetric kernel, and ignores an abort.
      .may_block = signature.arena_offset.has_value()};
  if (!operation.captured) return launch_now(operation, signature.kind, options, label);
  graphs->launch(operation, options, context_.wait(label));
  watchdog_.note_captured(signature.kind);
  context_.recorder->advance(label, FlightRecorder::State::done);
  return kCapturedTicket;
}

Ticket LaunchQueue::launch_now(const Operation& operation, Kind kind, const Launcher::Options& options,
                               const Label& label) {
  while (const Ticket oldest = watchdog_.ticket_to_wait_for()) synchronize(oldest);
  const Stream stream = launcher_->stream();
  const Ticket ticket = watchdog_.begin_operation(label, kind);
  cuda::write_when_reached(stream, &signals().started, static_cast<std::uint32_t>(ticket));
  if (operation.timing && !operation.continues_timing) timer_.mark_start(*operation.timing, stream);
  watchdog_.end_operation(launcher_->launch(operation, options, context_.wait(label)));
  if (operation.timing) EventTimer::mark_end(*operation.timing, stream);
  cuda::write_when_reached(stream, &signals().ended, static_cast<std::uint32_t>(ticket));
  if (!operation.until_token) record_end(ticket);
  return ticket;
}

void LaunchQueue::record_end(Ticket ticket) {
  const std::lock_guard lock(ends_mutex_);
  if (ends_.empty() || ends_.front().ticket > watchdog_.last_succeeded()) ends_.emplace_front();
  ends_.front().event.record(launcher_->stream());
  ends_.front().ticket = ticket;
  ends_.splice(ends_.end(), ends_, ends_.begin());
}

void LaunchQueue::make_stream_wait(Stream stream, Ticket ticket) {
  if (watchdog_.succeeded(ticket)) return;
  const std::lock_guard lock(ends_mutex_);
  const auto end = std::ranges::find(ends_, ticket, &End::ticket);
  // If the ticket is gone, its event has been reused, which happens only after the operation has succeeded.
  if (end != ends_.end()) end->event.make_stream_wait(stream);
}

// This queries the streams too, because only a CUDA call reports a device fault, which otherwise looks like a hang.
bool LaunchQueue::done(Ticket ticket) {
  if (watchdog_.succeeded(ticket)) return true;
  const cuda::OutsideCapture outside;
  return launcher_->idle() && watchdog_.succeeded(ticket);
}

// This loop needs no deadline: the watchdog fails the group at the timeout, and `succeeded` then throws.
void LaunchQueue::synchronize(Ticket ticket) {
  LowLatencyBackoff pacing;
  while (!done(ticket)) {
    for (const auto ask_again = Clock::now() + std::chrono::milliseconds(5); Clock::now() < ask_again; pacing.pause()) {
      if (watchdog_.succeeded(ticket)) return;
    }
  }
}

void LaunchQueue::shut_down() const noexcept {
  // A separate `Failure` keeps errors during shutdown from being reported to ranks that have finished too.
  Context own = context_;
  own.failure = std::make_shared<Failure>();
  own.monitor = nullptr;
  // Half of the timeout is for a clean shutdown, and the other half for aborting if that fails.
  own.timeout = (own.timeout + Timeout(1)) / 2;
  const auto close = [own, communicator = communicator_] {
    try {
      cuda::adopt_thread(own.device);
      communicator->shut_down(own.wait({"shutdown"}));
    } catch (const std::exception& error) {
      own.log.warn("aborting NCCL: {}", error.what());
      communicator->abort(own.device);
    }
  };
  const auto abort = [device = own.device, communicator = communicator_] { communicator->abort(device); };
  if (context_.failure->happened()) {
    if (run_until(Clock::now() + kGrace, abort)) return;
  } else if (run_until(Clock::now() + own.timeout, close)) {
    return;
  } else {
    std::ignore = run_until(Clock::now() + std::min<Timeout>(own.timeout, kGrace), abort);
  }
  own.log.warn("NCCL did not shut down in time and was left behind; all ranks should release a group together");
}

}  // namespace gradsync::detail::nccl
