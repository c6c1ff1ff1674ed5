#pragma once

#include "reducer/buckets/setup_check.hpp"
#include "reducer/observe/step_timer.hpp"
#include "reducer/observe/trace_recorder.hpp"
#include "reducer/step/step_runner.hpp"

namespace gradsync::detail {

/// Only constructs and owns the parts of a `Reducer`. Their constructors are collective, so the order matters.
class ReducerCore {
 public:
  ReducerCore(Backend& parent, std::vector<Parameter> parameters, ReducerOptions as_given,
              const MakeReduction& make_reduction, const LastingMemory& memory = {});

  // An elastic job replaces the core of its Reducer, and needs these three.

  /// The Reducer that holds this core.
  Reducer* owner = nullptr;
  /// The options before they were adapted to the group.
  ReducerOptions given;
  /// Whether the caller is applying a step that has been committed, which a failure must not interrupt.
  std::atomic<bool> is_updating = false;

  const ParameterTable table;
  const ReducerOptions options;
  const std::shared_ptr<Backend> backend;
  const SetupCheck setup_check;
  const GradientStore store;
  BucketRebuilder rebuilder;
  StepCollectives collectives;
  const std::unique_ptr<BucketReduction> reduction;
  /// These two are null unless the options ask for them.
  const std::unique_ptr<StepTimer> timer;
  const std::unique_ptr<TraceRecorder> recorder;
  StepRunner runner;
};

struct ReducerAccess {
  /// Makes a Reducer. If `make_reduction` is given, it takes the place of the reduction that the options would choose.
  static Reducer make(const ProcessGroup& group, std::vector<Parameter> parameters, const ReducerOptions& options,
                      const MakeReduction& make_reduction);
  /// Gives the Reducer that holds `old` another core.
  static void replace(const ReducerCore& old, std::shared_ptr<ReducerCore> core);
  /// Null if the Reducer has been moved from.
  static const std::shared_ptr<ReducerCore>& core(const Reducer& reducer) { return reducer.core_; }
};

}  // namespace gradsync::detail
