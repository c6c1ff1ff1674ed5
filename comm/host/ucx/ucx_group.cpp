#include "comm/host/ucx/ucx_group.hpp"

#include "comm/base/hash.hpp"
#include "comm/health/monitor.hpp"
#include "comm/host/host_backend.hpp"
#include "comm/host/ucx/ucx_transport.hpp"

namespace gradsync::detail::host {

ProcessGroup make_ucx_group(Context context, ConnectedRanks ranks, const Tuning& tuning) {
  LinkChannel* channel = ranks.channel.get();
  context.monitor = std::make_shared<Monitor>(context, std::move(ranks.channel));
  const auto make_transport = [&] {
    if (channel == nullptr) return make_ucx_transport(nullptr, 0, {0});
    const auto endpoints = std::make_shared<ucx::Endpoints>(ranks.interface, context.size, tuning.is_disposable);
    const std::string host = fmt::format("{:016x}", hash_text(tcp::host_identity() + tuning.host_id));
    std::vector<std::string> addresses = channel->allgather(host + endpoints->address(), context.wait({"start-up"}));
    std::vector<std::uint64_t> host_ids;
    for (std::string& address : addresses) {
      host_ids.push_back(hash_text(address.substr(0, host.size())));
      address.erase(0, host.size());
    }
    endpoints->connect(std::move(addresses));
    return make_ucx_transport(endpoints, context.rank, host_ids);
  };
  return Access::group(start_backend(context, make_transport, tuning));
}

}  // namespace gradsync::detail::host
