#include <gradsync/elastic.hpp>

#include "comm/membership/ledger.hpp"

namespace gradsync {

struct ElasticWatcher::State {
  detail::Ledger ledger;
  detail::Epoch last{};
};

ElasticWatcher::ElasticWatcher(const StoreServerOptions& server)
    : state_(std::make_shared<State>(State{detail::Ledger::on_server(server)})) {}

ElasticStatus ElasticWatcher::status() {
  auto& [ledger, last] = *state_;
  ElasticStatus status;
  while (auto next = ledger.epoch(last.number + 1)) {
    last = std::move(*next);
    for (const detail::Loss& loss : last.losses) status.evicted.push_back(loss.member.tag);
  }
  status.min_size = last.min_size;
  if (last.number > 0) status.state = ElasticStatus::State::running;
  if (last.state == detail::Epoch::State::stopped) status.state = ElasticStatus::State::stopped;
  if (last.state == detail::Epoch::State::finished) status.state = ElasticStatus::State::finished;
  if (const detail::Member* reporter = last.find(last.reason); reporter != nullptr && !ledger.is_reported())
    status.reporter = reporter->tag;
  return status;
}

void ElasticWatcher::stop(const std::string& reason) {
  auto& [ledger, last] = *state_;
  while (!last.has_ended())
    last = ledger.propose({.number = last.number + 1, .state = detail::Epoch::State::stopped, .reason = reason});
}

}  // namespace gradsync
