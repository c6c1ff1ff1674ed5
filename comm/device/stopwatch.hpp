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

  /// Records a lap: the time at which `stream` reaches this point.
  virtual void lap(Stream stream) = 0;
  /// Removes the oldest lap and returns its time (in us, from an arbitrary origin) if the stream has reached it.
  virtual std::optional<double> take() = 0;
  /// Drops the laps not yet taken.
  virtual void reset() = 0;
};

}  // namespace gradsync::detail
