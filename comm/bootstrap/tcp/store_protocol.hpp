// The protocol of gradsync's TCP store, and the server's side of it, without any I/O.
//
// Each message is one frame of words, separated by single spaces. The last word may itself contain spaces.
//
//     server: gradsync store 1
//     client: join RANK SIZE JOB SECRET     server: ok SECRET
//     client: set KEY VALUE                 server: ok
//     client: put KEY VALUE                 server: ok VALUE, which is the earlier one if KEY had one
//     client: get KEY                       server: ok VALUE, or none
//
// The server answers anything else with "no REASON" and hangs up.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>

namespace gradsync::detail::tcp {

inline constexpr std::string_view kStoreBanner = "gradsync store 1";
inline constexpr std::size_t kMostKeyBytes = 1024;
inline constexpr std::size_t kMostValueBytes = std::size_t{64} << 10;
inline constexpr std::size_t kMostRequestBytes = kMostKeyBytes + kMostValueBytes + 16;
inline constexpr std::size_t kMostTokenBytes = 256;

/// What the ranks of a job have in common, and so what tells them from those of another job.
struct Job {
  int size = 1;
  /// The launcher's name for the job, if it has one.
  std::string name{};
  /// The job's secret, if it has one.
  std::string token{};

  /// Returns the JOB word of a request to join.
  [[nodiscard]] std::string label() const;
};

/// Answers clients' requests. If the job has a token, only its holders may join. Otherwise each rank number may join
/// once, and is given a secret with which it may come again; a number is freed if its holder goes away while some rank
/// has never been there.
class StoreProtocol {
 public:
  using Client = std::uint64_t;

  struct Reply {
    std::string frame;
    /// Whether the client has joined and may go on. If not, it is hung up on.
    bool welcome = true;
  };

  explicit StoreProtocol(Job job);

  Reply answer(Client client, std::string_view request);
  void disconnect(Client client);

 private:
  Reply join(Client client, std::string_view request);
  Reply set(std::string_view request);

  Job job_;
  std::string secret_;
  /// The rank of each client that has joined, and the client that has taken each rank number.
  std::map<Client, int> clients_;
  std::map<int, Client> taken_;
  std::map<std::string, std::string, std::less<>> values_;
  std::size_t stored_bytes_ = 0;
};

}  // namespace gradsync::detail::tcp
