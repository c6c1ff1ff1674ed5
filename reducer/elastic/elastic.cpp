// The public `ElasticJob`, which passes its calls to an `ElasticCore`.
#include <gradsync/elastic.hpp>

#include "reducer/elastic/elastic_core.hpp"

namespace gradsync {

ElasticJob::ElasticJob(const ElasticOptions& options) : core_(std::make_shared<detail::ElasticCore>(options)) {
  detail::Inheritable::track(core_);
}
ElasticJob::~ElasticJob() = default;
ElasticJob::ElasticJob(ElasticJob&& other) noexcept = default;
ElasticJob& ElasticJob::operator=(ElasticJob&& other) noexcept = default;

detail::ElasticCore& ElasticJob::core() const {
  if (!core_) detail::reject("this ElasticJob has been moved from");
  core_->require_own("ElasticJob");
  return *core_;
}

const ProcessGroup& ElasticJob::group() const { return core().group(); }
void ElasticJob::keep(Reducer& reducer) { core().keep(reducer); }
void ElasticJob::keep(BufferList state) { core().state_to_add_to().add(state); }
void ElasticJob::keep(StateCallbacks state) { core().state_to_add_to().add(std::move(state)); }
void ElasticJob::keep_forward_state(BufferList state) { core().state_to_add_to().add_forward(state, group()); }
std::optional<Turn> ElasticJob::next(std::int64_t end) { return core().next(end); }
void ElasticJob::commit() { core().commit(); }
void ElasticJob::end_early() { core().end_early(); }
void ElasticJob::retry() { core().retry(); }
void ElasticJob::leave(const std::string& reason) { core().leave(reason); }
std::optional<ElasticProgress> ElasticJob::progress() const { return core().progress(); }
bool ElasticJob::reports() const { return core().reports(); }

bool ElasticJob::run(std::int64_t end, const std::function<void(const Turn&)>& compute,
                     const std::function<void(const Turn&)>& update) {
  while (const std::optional<Turn> turn = next(end)) {
    try {
      compute(*turn);
      commit();
      update(*turn);
    } catch (const GroupError&) {
      retry();
    } catch (const std::exception& error) {
      leave(fmt::format("it threw: {}", error.what()));
      throw;
    } catch (...) {
      leave("it threw an unknown exception");
      throw;
    }
  }
  return reports();
}

}  // namespace gradsync
