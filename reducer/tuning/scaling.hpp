#pragma once

#include <vector>

#include "reducer/tuning/curve.hpp"

namespace gradsync::detail {

struct JobSize {
  int ranks = 2;
  int hosts = 1;

  bool operator==(const JobSize&) const = default;
};

/// Returns the time of an allreduce in a job of that size, from one or more measurements of the same link.
Curve curve_at(std::vector<const Link*> measurements, JobSize job, Outlook outlook);

}  // namespace gradsync::detail
