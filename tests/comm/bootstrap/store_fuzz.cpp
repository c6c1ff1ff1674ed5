// Feeds the TCP store's server arbitrary requests from several clients, between those of a rank of the job.
#include <cstdint>
#include <cstdlib>
#include <string_view>

#include "comm/bootstrap/tcp/store_protocol.hpp"

// Each line of the input is a request. Its first byte chooses the client, and whether that disconnects afterwards.
// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace gradsync::detail::tcp;
  for (const Job& job : {Job{.size = 3}, Job{.size = 3, .token = std::string(40, '\n')}}) {
    constexpr StoreProtocol::Client kRank = 100;
    StoreProtocol protocol(job);
    protocol.answer(kRank, "join 0 3 " + job.label() + " " + job.token);
    protocol.answer(kRank, "set key kept");
    for (std::string_view input(reinterpret_cast<const char*>(data), size); !input.empty();) {
      const auto first = static_cast<unsigned char>(input[0]);
      std::string request(input.substr(1, input.find('\n', 1) - 1));
      input.remove_prefix(std::min(input.size(), request.size() + 2));
      // The fuzzer would not find the job's label by itself.
      if (const auto at = request.find("LABEL"); at != std::string::npos) request.replace(at, 5, job.label());
      const StoreProtocol::Reply reply = protocol.answer(first % 4U, request);
      // No request can hold the token, which is made of line ends.
      if (reply.frame.size() > kMostRequestBytes || (reply.welcome && !job.token.empty())) std::abort();
      if (!reply.welcome || first >= 128) protocol.disconnect(first % 4U);
    }
    const std::string value = protocol.answer(kRank, "get key").frame;
    if (!value.starts_with("ok ") || (!job.token.empty() && value != "ok kept")) std::abort();
  }
  return 0;
}
