// Rank 0 makes up a secret, which the store's rendezvous hands to all ranks. Each rank then listens, and finds its
// parent's address in the store. Over that tree the ranks gather all addresses, and connect to their other neighbours.
// So a rank makes the same few calls of the store however large the job is.
#include "comm/bootstrap/mesh_rendezvous.hpp"

#include <sstream>
#include <system_error>

#include "comm/base/hash.hpp"
#include "comm/base/rank_tree.hpp"
#include "comm/bootstrap/launcher.hpp"
#include "comm/bootstrap/store_rendezvous.hpp"
#include "comm/bootstrap/tcp/mesh.hpp"
#include "comm/bootstrap/tcp/secret.hpp"
#include "comm/health/messages.hpp"

namespace gradsync::detail {
namespace {

/// What a rank tells the others about itself.
struct Card {
  tcp::Address address;
  bool on_device = false;

  [[nodiscard]] std::string text() const { return fmt::format("{} {} {:d}", address.host, address.port, on_device); }
  static Card parse(const std::string& text) {
    Card card;
    std::istringstream(text) >> card.address.host >> card.address.port >> card.on_device;
    return card;
  }
};

/// Returns what a connection must begin with. It depends on the job's token, because many stores admit anybody.
std::string key_of_mesh(const std::string& secret) {
  return fmt::format("{}{:016x}", secret, hash_text(secret + read_variable("GRADSYNC_TOKEN").value_or("")));
}

void connect_to_parent(tcp::Mesh& mesh, const std::optional<std::string>& parents_card, const Context& context) {
  if (!parents_card) return;
  const int peer = RankTree(context.size).ancestor(context.rank);
  const tcp::Address address = Card::parse(*parents_card).address;
  mesh.set_address(peer, address);
  mesh.connect(peer);
  const Wait wait = context.wait({"start-up"});
  std::optional<int> status;
  std::ignore = wait.until([&] { return (status = mesh.connect_status(peer)).has_value(); });
  if (status == 0) return;
  wait.fail(fmt::format(
                "rank {} cannot connect to rank {} at {} ({}): that rank has ended or has another "
                "GRADSYNC_TOKEN, or GRADSYNC_SOCKET_IFNAME must name an interface on which the hosts reach each other",
                context.rank, peer, address.text(), std::generic_category().message(status.value_or(ETIMEDOUT))),
            {peer});
}

void connect_to_neighbours(tcp::Mesh& mesh, const std::vector<std::string>& cards, const Context& context) {
  for (int rank = 0; rank < context.size; ++rank) {
    Card card = Card::parse(cards[static_cast<std::size_t>(rank)]);
    if (card.on_device == context.device.is_host()) context.wait({"start-up"}).fail(kMixedDevices);
    mesh.set_address(rank, std::move(card.address));
  }
  for (const int peer : neighbours_of(context.rank, context.size)) {
    if (peer < context.rank) mesh.connect(peer);
  }
}

}  // namespace

ConnectedRanks connect_ranks(const Store& store, const std::string& known_host, const Context& context) {
  const std::string size_suffix = fmt::format("-{}", context.size);
  const std::string secret = context.rank == 0 ? tcp::make_secret() + size_suffix : receive_id(store, context);
  if (!secret.ends_with(size_suffix)) {
    context.wait({"start-up"})
        .fail(fmt::format("the world size is {} on rank 0, but {} on rank {}", secret.substr(secret.find('-') + 1),
                          context.size, context.rank));
  }
  const bool one_host = wait_for_all_ranks(store, context, secret, tcp::host_identity());
  const tcp::Interface interface = tcp::choose_interface(one_host, known_host);

  auto owned = std::make_unique<tcp::Mesh>(interface.address, context.rank, context.size, key_of_mesh(secret));
  tcp::Mesh& mesh = *owned;
  auto channel = std::make_unique<LinkChannel>(std::move(owned), context.rank, context.size);
  try {
    const Card own{{interface.address, mesh.port()}, !context.device.is_host()};
    context.or_fail([&] {
      connect_to_parent(mesh, pass_to_children(store, context, secret, own.text()), context);
      connect_to_neighbours(mesh, channel->allgather(own.text(), context.wait({"start-up"})), context);
    });
  } catch (const GroupError&) {
    // No monitor exists yet. Without the goodbye, the ranks that are connected would report this one as dead.
    channel->give_up(encode(context.failure->report()));
    throw;
  }
  return {std::move(channel), interface};
}

}  // namespace gradsync::detail
