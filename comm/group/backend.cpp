#include "comm/group/backend.hpp"

#include "comm/group/replica_check.hpp"

namespace gradsync::detail {
namespace {

/// Delays the release of an allocation until the operations that may be using it have finished.
class GroupMemory : public Inheritable {
 public:
  GroupMemory(std::shared_ptr<void> memory, Backend& group)
      : memory_(std::move(memory)), group_(group.weak_from_this()), failure_(group.context().failure) {}
  ~GroupMemory() {
    if (const auto alive = group_.lock()) alive->quiesce(Backend::Releasing::no);
    if (failure_->memory_at_risk()) keep_forever(memory_);
  }
  GroupMemory(const GroupMemory&) = delete;
  GroupMemory& operator=(const GroupMemory&) = delete;

  [[nodiscard]] void* data() const { return memory_.get(); }

 private:
  std::shared_ptr<void> memory_;
  std::weak_ptr<Backend> group_;
  std::shared_ptr<Failure> failure_;
};

}  // namespace

Backend::Backend(Context context, Capabilities capabilities, const LocalWork& local_work, std::shared_ptr<Order> order)
    : context_(std::move(context)), capabilities_(capabilities), local_work_(local_work), order_(std::move(order)) {}

Backend::~Backend() = default;

void Backend::leave() noexcept {
  // The other ranks have not seen this exception, and would go on waiting for this one.
  if (std::uncaught_exceptions() > exceptions_at_start_) {
    context_.failure->record({fmt::format("rank {} is leaving because of an exception, which destroyed its {}",
                                          context_.rank, context_.comm_id == 0 ? "group" : "Reducer"),
                              {context_.rank}});
  }
  quiesce(Releasing::yes);
  context_.recorder->close_communicator(context_.comm_id);
}

std::shared_ptr<void> Backend::own_memory(std::size_t size_bytes,
                                          const std::function<std::shared_ptr<void>(std::size_t)>& obtain) {
  context_.failure->refresh_and_check();
  auto owner = context_.or_fail([&] { return obtain(std::max<std::size_t>(size_bytes, 1)); });
  const auto held = std::make_shared<GroupMemory>(std::move(owner), *this);
  Inheritable::track(held);
  return {held, held->data()};
}

}  // namespace gradsync::detail
