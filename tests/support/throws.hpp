#pragma once

#include <gtest/gtest.h>

#include <initializer_list>
#include <string_view>
#include <vector>

#include <gradsync/error.hpp>

namespace gradsync::test {

/// Whether `call` throws an `Expected` whose message has all of `words`.
template <class Expected, class Call>
testing::AssertionResult throws(Call call, std::initializer_list<std::string_view> words = {}) {
  try {
    call();
  } catch (const Expected& error) {
    for (const std::string_view word : words) {
      if (std::string_view(error.what()).find(word) != std::string_view::npos) continue;
      return testing::AssertionFailure() << "the message lacks '" << word << "': " << error.what();
    }
    return testing::AssertionSuccess();
  } catch (const std::exception& error) {
    return testing::AssertionFailure() << "another kind of error was thrown: " << error.what();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

/// Like `throws`, and the error must blame exactly `culprits`.
template <class Expected = GroupError, class Call>
testing::AssertionResult blames(const std::vector<int>& culprits, Call call,
                                std::initializer_list<std::string_view> words = {}) {
  std::vector<int> blamed;
  std::string message;
  const auto noting = [&] {
    try {
      call();
    } catch (const GroupError& error) {
      blamed = error.culprits();
      message = error.what();
      throw;
    }
  };
  // NOLINTNEXTLINE(misc-const-correctness): it is moved from
  testing::AssertionResult result = throws<Expected>(noting, words);
  if (!result || blamed == culprits) return result;
  return testing::AssertionFailure() << "the culprits are " << testing::PrintToString(blamed) << ": " << message;
}

}  // namespace gradsync::test
