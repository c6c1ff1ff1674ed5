#include "reducer/buckets/setup_check.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "comm/base/hash.hpp"
#include "reducer/buckets/options.hpp"

namespace gradsync::detail {
namespace {

constexpr Label kLabel{"making a Reducer"};

struct Setting {
  std::string name;
  /// It has no line break, because the values are sent as lines of text.
  std::string value;
};

/// Lists all that the ranks must agree on. Each list of variable length gets an end marker, so that the first
/// difference between two ranks is always between two settings of the same name.
std::vector<Setting> settings_of(const ParameterTable& table, const ReducerOptions& options) {
  std::vector<Setting> settings;
  const auto add = [&](std::string name, const auto& value) {
    settings.push_back({std::move(name), fmt::to_string(value)});
  };
  add("the version of gradsync", GRADSYNC_VERSION);
  const Overloaded text_of{[](Storage storage) { return name_of(storage); },
                           [](ReduceOp op) { return name_of(op); },
                           [](std::optional<DType> dtype) { return dtype ? name_of(*dtype) : "none"; },
                           [](const std::optional<Plan>& plan) { return plan ? "one given" : "none given"; },
                           [](ShardRule rule) { return rule == ShardRule::elements ? "elements" : "whole_parameters"; },
                           [](const CommHook& hook) { return hook.reduce ? fmt::format("{:?}", hook.name) : "none"; },
                           [](const auto& value) { return value; }};
  for_each_option(options, [&](const std::string& name, const auto& value) {
    // These may differ from rank to rank. A plan file has been read into `plan`, whose buckets are compared below.
    if (name == "record_timings" || name == "trace_folder" || name == "plan_file") return;
    add(name == "plan" ? "the plan" : name, text_of(value));
  });
  for (ParameterId id = 0; id < table.size(); ++id) {
    const Parameter& parameter = table[id];
    add(fmt::format("parameter {}", id),
        fmt::format("{:?} {} [{}]{}{}", parameter.name, name_of(parameter.dtype), fmt::join(parameter.shape, ", "),
                    parameter.hooks == 1 ? "" : fmt::format(" with hooks = {}", parameter.hooks),
                    table.is_sparse(id) ? fmt::format(" with sparse_rows = {}", parameter.sparse_rows) : ""));
  }
  add(fmt::format("parameter {}", table.size()), "none");

  const std::vector<Bucket> buckets = options.plan.value_or(Plan()).buckets;
  for (std::size_t index = 0; index < buckets.size(); ++index) {
    const std::string name = fmt::format("bucket {} of the plan", index);
    for (const ParameterId id : buckets[index].parameters) add(name, table.quoted(id) + " next");
    add(name, "no more");
  }
  return settings;
}

/// Collective. Returns the `text` of rank `from`. It allocates, so it is used only to explain a failure.
std::string broadcast_text(Backend& backend, int from, const std::string& text) {
  const bool own = backend.context().rank == from;
  HostExchange length(backend, 1, DType::i64);
  length.values<std::int64_t>()[0] = own ? std::ssize(text) : 0;
  length.reduce(kLabel);
  HostExchange bytes(backend, static_cast<std::size_t>(length.values<std::int64_t>()[0]), DType::u8);
  if (own) std::ranges::copy(text, bytes.values<char>().begin());
  bytes.reduce(kLabel);
  const auto shared = bytes.values<char>();
  return {shared.begin(), shared.end()};
}

[[noreturn]] void fail_with_first_difference(Backend& backend, const std::vector<Setting>& settings) {
  const Context& context = backend.context();
  std::string lines;
  for (const Setting& setting : settings) lines += setting.value + '\n';
  const std::string lines_of_first = broadcast_text(backend, 0, lines);
  const auto differs_at = std::ranges::mismatch(lines, lines_of_first).in1;

  constexpr std::int64_t kNowhere = std::numeric_limits<std::int64_t>::max();
  HostExchange exchange(backend, static_cast<std::size_t>(context.size), DType::i64);
  exchange.values<std::int64_t>()[static_cast<std::size_t>(context.rank)] =
      lines == lines_of_first ? kNowhere : std::count(lines.begin(), differs_at, '\n');
  exchange.reduce(kLabel);
  const auto places = exchange.values<std::int64_t>();
  const std::int64_t place = std::ranges::min(places);
  std::vector<int> culprits;
  for (int rank = 0; rank < context.size; ++rank) {
    if (places[static_cast<std::size_t>(rank)] == place) culprits.push_back(rank);
  }

  const Setting& own = settings.at(static_cast<std::size_t>(place));
  const int other = culprits[0];
  const std::string first_value = broadcast_text(backend, 0, own.value);
  const std::string other_value = broadcast_text(backend, other, own.value);
  const std::string others =
      culprits.size() > 1 ? fmt::format(" ({} ranks differ from rank 0 there)", culprits.size()) : "";
  if (context.size > 2 && std::ssize(culprits) == context.size - 1) culprits = {0};
  context.wait(kLabel).fail(fmt::format("the ranks differ in {}: rank 0 has {}, but rank {} has {}{}", own.name,
                                        first_value, other, other_value, others),
                            culprits);
}

}  // namespace

std::uint64_t setup_digest(const ParameterTable& table, const ReducerOptions& options) {
  std::uint64_t digest = 0;
  for (const Setting& setting : settings_of(table, options)) digest = mix(digest, hash_text(setting.value));
  return digest;
}

SetupCheck::SetupCheck(Backend& backend, const ParameterTable& table, const ReducerOptions& options)
    : digests_(backend, 3, DType::i64),
      created_at_us_(std::chrono::system_clock::now().time_since_epoch() / std::chrono::microseconds(1)) {
  if (backend.context().size == 1) return;
  // One max-allreduce of x and ~x gives both the maximum and the minimum of x, which are equal if all ranks agree.
  const auto values = digests_.values<std::int64_t>();
  values[0] = static_cast<std::int64_t>(setup_digest(table, options));
  values[1] = ~values[0];
  values[2] = created_at_us_;
  backend.synchronize(digests_.reduce(kLabel));
  created_at_us_ = values[2];
  if (values[0] != ~values[1]) fail_with_first_difference(backend, settings_of(table, options));
}

}  // namespace gradsync::detail
