// What travels on the side channel, as JSON.
#pragma once

#include <string>

#include "comm/health/failure.hpp"
#include "comm/health/status.hpp"

namespace gradsync::detail {

struct Question {
  int asker = 0;
  /// Counts the asker's questions from 1.
  std::uint64_t serial = 0;
  /// Whether the asker will announce a failure once it has the answers.
  bool final = false;

  bool operator==(const Question&) const = default;
};

/// Asks the other ranks not to time out for this long.
struct Lease {
  std::int64_t milliseconds = 0;
};

/// A departure is an answer to no question.
struct Answer {
  int rank = 0;
  Question question{};
  Status status{};
};

std::string encode(Report report);
std::string encode(const Question& question);
std::string encode(const Lease& lease);
std::string encode(Answer answer);

/// For the four types above. Throws for anything else.
template <class Message>
Message decode(const std::string& text);

}  // namespace gradsync::detail
