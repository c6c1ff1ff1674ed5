#pragma once

#include <memory>
#include <optional>

#include <gradsync/stream.hpp>

namespace gradsync::detail {

/// Times points in a rank's work: by the host's clock, or on a GPU by events, without waiting for them.
class Stopwatch {
 public:
  static std::unique_ptr<Stopwatch> on(Device device);
  virtual ~Stopwatch() = default;

  /// Notes when `stream` gets here.
  virtual void lap(Stream stream) = 0;
  /// The oldest lap not yet taken, in microseconds since some earlier time. Nothing if it has not been reached.
  virtual std::optional<double> take() = 0;
  /// Drops the laps not yet taken.
  virtual void reset() = 0;
};

}  // namespace gradsync::detail
