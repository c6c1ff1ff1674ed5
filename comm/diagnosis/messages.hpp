// What travels on the side channel, as JSON.
#pragma once

#include <string>

#include "comm/diagnosis/status.hpp"
#include "comm/failure.hpp"

namespace gradsync::detail {

struct Question {
  int asker = 0;
  /// Whether the asker will announce a failure once it has the answers.
  bool final = false;
};

struct Answer {
  int rank = 0;
  Status status{};
};

std::string encode(Report report);
std::string encode(const Question& question);
std::string encode(Answer answer);

/// For the three types above. Throws for anything else.
template <class Message>
Message decode(const std::string& text);

}  // namespace gradsync::detail
