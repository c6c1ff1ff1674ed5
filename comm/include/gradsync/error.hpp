#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include <gradsync/config.hpp>

namespace gradsync {

/// The base of everything that gradsync throws.
class GRADSYNC_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The call was rejected: a bad argument, a call out of turn, or something that this build lacks. Nothing was sent and
/// nothing has changed, so a corrected call may follow.
class GRADSYNC_API UsageError : public Error {
 public:
  using Error::Error;
};

/// The group has failed for good, along with its Reducers. Their later calls throw this same error, and the output of
/// every unfinished operation is undefined. They can still be destroyed, which ends in bounded time.
class GRADSYNC_API GroupError : public Error {
 public:
  explicit GroupError(const std::string& message, std::vector<int> culprits = {});

  /// The ranks that caused the failure or were being waited for, in ascending order. Empty when that is not known.
  [[nodiscard]] const std::vector<int>& culprits() const noexcept;

 private:
  std::vector<int> culprits_;
};

/// A `GroupError` because a wait reached the group's timeout.
class GRADSYNC_API TimeoutError : public GroupError {
 public:
  using GroupError::GroupError;
};

/// A file could not be read, or is malformed. The message has the form `file:line: cause`.
class GRADSYNC_API FileError : public Error {
 public:
  using Error::Error;
};

}  // namespace gradsync
