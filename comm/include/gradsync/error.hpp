#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include <gradsync/config.hpp>

namespace gradsync {

/// The base class of every error that gradsync throws.
class GRADSYNC_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The call was rejected because of a bad argument, a call out of order, or a feature that this build lacks. Nothing
/// was sent and nothing has changed, so a corrected call may follow.
class GRADSYNC_API UsageError : public Error {
 public:
  using Error::Error;
};

/// The group and its Reducers have failed permanently. Later calls throw this same error, and the output of every
/// unfinished operation is undefined. The objects can still be destroyed, which takes a bounded time.
class GRADSYNC_API GroupError : public Error {
 public:
  explicit GroupError(const std::string& message, std::vector<int> culprits = {});

  /// Returns the ranks that caused the failure or were being waited for, ascending, or none if they are not known.
  [[nodiscard]] const std::vector<int>& culprits() const noexcept;

 private:
  std::vector<int> culprits_;
};

/// The group has failed because a wait reached its timeout.
class GRADSYNC_API TimeoutError : public GroupError {
 public:
  using GroupError::GroupError;
};

/// A file could not be read or written, or is malformed. The message names the file and the cause.
class GRADSYNC_API FileError : public Error {
 public:
  using Error::Error;
};

}  // namespace gradsync
