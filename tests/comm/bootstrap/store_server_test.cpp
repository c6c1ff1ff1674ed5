// Tests whom the TCP store admits, and that bad requests do the job no harm. Everything is on loopback.
#include "comm/bootstrap/tcp/store_server.hpp"

#include <gtest/gtest.h>

#include <cstring>
#include <list>

#include "comm/bootstrap/tcp/blocking_socket.hpp"
#include "comm/bootstrap/tcp/event_loop.hpp"
#include "comm/bootstrap/tcp/store_client.hpp"
#include "tests/support/throws.hpp"

namespace gradsync::detail::tcp {
namespace {

using namespace std::chrono_literals;
using test::throws;

std::string join_request(int rank, const Job& job, const std::string& secret = "") {
  return fmt::format("join {} {} {} {}", rank, job.size, job.label(), secret);
}

TEST(StoreProtocol, WithoutATokenEachRankJoinsOnceAndMayComeBackWithTheSecret) {
  const Job job{.size = 2};
  StoreProtocol protocol(job);
  const std::string secret = protocol.answer(1, join_request(0, job)).frame.substr(3);
  EXPECT_EQ(secret.size(), 32U);
  EXPECT_FALSE(protocol.answer(2, join_request(0, job)).welcome);
  protocol.disconnect(1);
  EXPECT_TRUE(protocol.answer(3, join_request(0, job)).welcome) << "a rank that left early has been restarted";
  EXPECT_TRUE(protocol.answer(4, join_request(1, job)).welcome);
  protocol.disconnect(4);
  EXPECT_FALSE(protocol.answer(5, join_request(1, job)).welcome) << "the job is complete";
  EXPECT_TRUE(protocol.answer(6, join_request(1, job, secret)).welcome);
}

TEST(StoreProtocol, OtherJobsAndClientsThatHaveNotJoinedAreRefused) {
  const Job job{.size = 2, .name = "7.0", .token = "open sesame"};
  StoreProtocol protocol(job);
  for (const std::string& request :
       {join_request(0, job), join_request(0, job, "open sesamE"), join_request(2, job, job.token),
        join_request(-1, job, job.token), join_request(0, {3, job.name, job.token}, job.token),
        join_request(0, {2, "7.1", job.token}, job.token), std::string("get key"), std::string("set key value"),
        std::string("join"), std::string()}) {
    EXPECT_FALSE(protocol.answer(1, request).welcome) << request;
  }
  EXPECT_TRUE(protocol.answer(1, join_request(0, job, job.token)).welcome);
}

TEST(StoreProtocol, WhatIsStoredIsBounded) {
  StoreProtocol protocol({});
  protocol.answer(1, join_request(0, {}));
  EXPECT_FALSE(protocol.answer(1, "set key " + std::string(kMostValueBytes + 1, 'x')).welcome);
  int stored = 0;
  while (stored < 1000 && protocol.answer(1, fmt::format("set {} {:x<65536}", stored, "")).welcome) ++stored;
  EXPECT_EQ(stored, 263);
  EXPECT_EQ(protocol.answer(1, "get 0").frame.size(), kMostValueBytes + 3);
}

class TcpStore : public testing::Test {
 protected:
  [[nodiscard]] Store connect(int rank) const {
    return connect_to_store(address_, ServedBy::launcher, job_, Context::make(rank, 2, {}, 60s, {}));
  }

  static std::string framed(std::uint32_t length, const std::string& bytes) {
    return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + bytes;
  }

  static testing::AssertionResult is_hung_up_on(BlockingSocket& socket) {
    return throws<std::system_error>([&] { socket.read(1 << 20, Clock::now() + 60s); }, {"reset"});
  }

  Job job_{.size = 2, .token = "token"};
  StoreServer server_{{.size = 2, .token = "token"}};
  Address address_{"127.0.0.1", server_.port()};
};

TEST_F(TcpStore, MalformedAndOversizedRequestsDoTheJobNoHarm) {
  const Store first = connect(0);
  first.set("key", "two words");
  const std::string join = join_request(1, job_, job_.token);
  const std::string joined = framed(static_cast<std::uint32_t>(join.size()), join);
  for (const std::string& bytes : {std::string("GET / HTTP/1.1\r\n\r\n"), framed(0xFFFFFFFF, ""), framed(513, ""),
                                   framed(0, ""), framed(12, "set key lost"), joined + framed(1 << 20, ""),
                                   joined + framed(4, "drop") + framed(9, "set key x")}) {
    BlockingSocket socket(address_, Clock::now() + 60s);
    socket.write(bytes, Clock::now() + 60s);
    EXPECT_TRUE(is_hung_up_on(socket));
  }
  EXPECT_EQ(connect(1).get("key"), "two words");
  EXPECT_EQ(first.get("other"), std::nullopt);
}

TEST_F(TcpStore, IdleStrangersCannotKeepARankOut) {
  const Store first = connect(0);
  std::list<BlockingSocket> idle;
  for (std::size_t i = 0; i <= EventLoop::kMostStrangers; ++i) idle.emplace_back(address_, Clock::now() + 60s);
  EXPECT_TRUE(is_hung_up_on(idle.front()));
  connect(1).set("key", "value");
  EXPECT_EQ(first.get("key"), "value");
}

TEST_F(TcpStore, ListensOnTheNamedAddressOnly) {
  EXPECT_TRUE(answers_as_store(address_));
  EXPECT_FALSE(answers_as_store({"127.0.0.2", address_.port}));
}

TEST_F(TcpStore, SaysWhyItCannotListen) {
  EXPECT_TRUE(throws<UsageError>([&] { return StoreServer({.port = address_.port}); }, {"in use by another job"}));
  const EventLoop other({"127.0.0.1", 0}, {}, {});
  EXPECT_TRUE(throws<UsageError>([&] { return StoreServer({.port = other.port()}); }, {"in use by another program"}));
  // This address is reserved for documentation, and binding to it sends nothing.
  EXPECT_TRUE(throws<UsageError>([] { return StoreServer({.host = "192.0.2.1"}); }, {"not an address of this host"}));
}

}  // namespace
}  // namespace gradsync::detail::tcp
