#include "reducer/reducer_core.hpp"

#include "comm/base/reject.hpp"
#include "comm/group/submit.hpp"
#include "reducer/buckets/bucketing.hpp"
#include "reducer/reduction/hook_reduction.hpp"
#include "reducer/reduction/quantized_reduction.hpp"

namespace gradsync::detail {
namespace {

/// Everything that can be rejected comes before the first collective, so that a rejection leaves the group as it was.
ReducerOptions checked(ReducerOptions options, const ParameterTable& table, const Backend& parent) {
  const Context& context = parent.context();
  forbid_capture(parent, "Reducer", current_stream(context.device));
  if (options.storage > Storage::staged) reject("Reducer: {} is not a Storage", static_cast<int>(options.storage));
  if (options.op != ReduceOp::mean && options.op != ReduceOp::sum) reject("Reducer: `op` must be mean or sum");
  if (options.send_unused_contents && options.storage == Storage::staged) {
    reject("Reducer: with Storage::staged an unused gradient has no contents, so send_unused_contents cannot be set");
  }
  if (const DType wire = options.wire_dtype.value_or(DType::f32);
      wire != DType::i8 && (wire == DType::f64 || !is_floating(wire))) {
    reject("Reducer: wire_dtype is {}, and not bf16, f16, f32 or i8", name_of(wire));
  }
  if (options.shard_rule > ShardRule::whole_parameters)
    reject("Reducer: {} is not a ShardRule", static_cast<int>(options.shard_rule));
  if (const CommHook& hook = options.comm_hook; hook.name.empty() != (hook.reduce == nullptr)) {
    reject("Reducer: comm_hook needs both a function and a name, by which the ranks compare it");
  }
  if (options.comm_hook.reduce && options.wire_dtype)
    reject("Reducer: comm_hook decides what is sent, so wire_dtype cannot be set too");
  load_plan(options, table);
  GradientStore::check(table, options.storage, context.device);
  options.trace_folder = TraceRecorder::prepare_folder(options.trace_folder);
  if (context.size == 1) {
    options.overlap = options.sharded = false;
    options.wire_dtype.reset();
  }
  return options;
}

bool reduces_densely(const ReducerOptions& options) { return !options.comm_hook.reduce && !quantizes(options); }

std::unique_ptr<BucketReduction> choose_reduction(Backend& backend, const ParameterTable& table,
                                                  const GradientStore& store, const ReducerOptions& options) {
  if (reduces_densely(options)) return std::make_unique<DenseReduction>(backend, store, options);
  if (quantizes(options)) return std::make_unique<QuantizedReduction>(backend, table, store, options);
  return std::make_unique<HookReduction>(backend, store, options);
}

}  // namespace

ReducerCore::ReducerCore(Backend& parent, std::vector<Parameter> parameters, ReducerOptions as_given,
                         const MakeReduction& make_reduction, const LastingMemory& memory)
    : given(std::move(as_given)),
      table(std::move(parameters)),
      options(checked(given, table, parent)),
      backend(parent.duplicate({"making a Reducer"})),
      setup_check(*backend, table, options),
      store(*backend, table, options, !make_reduction && reduces_densely(options), memory.arena),
      rebuilder(*backend, table, options),
      collectives(*backend, table, store, options, memory),
      reduction((make_reduction ? make_reduction : choose_reduction)(*backend, table, store, options)),
      timer(options.record_timings ? std::make_unique<StepTimer>(backend->context(), table, *reduction) : nullptr),
      recorder(options.trace_folder.empty()
                   ? nullptr
                   : std::make_unique<TraceRecorder>(backend->context(), table, options, setup_check.created_at_us())),
      runner({*backend, table, options, store, rebuilder, collectives, *reduction, {timer.get(), recorder.get()}}) {}

Reducer ReducerAccess::make(const ProcessGroup& group, std::vector<Parameter> parameters, const ReducerOptions& options,
                            const MakeReduction& make_reduction) {
  Backend& parent = Access::backend(group);
  parent.require_own("Reducer");
  auto core = std::make_shared<ReducerCore>(parent, std::move(parameters), options, make_reduction);
  Inheritable::track({core, &core->runner});
  return Reducer(std::move(core));
}

void ReducerAccess::replace(const ReducerCore& old, std::shared_ptr<ReducerCore> core) {
  Inheritable::track({core, &core->runner});
  *old.owner = Reducer(std::move(core));
}

}  // namespace gradsync::detail
