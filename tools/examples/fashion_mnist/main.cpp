// Trains a small network on Fashion-MNIST, with each rank taking a part of every batch.
#include <getopt.h>

#include <array>
#include <cstdio>
#include <future>

#include <gradsync/elastic.hpp>
#include <gradsync/init.hpp>

#include "trainer.hpp"

namespace fashion {
namespace {

Settings parse(int argc, char** argv) {
  const std::array<option, 13> options{{{"data", required_argument, nullptr, 'd'},
                                        {"epochs", required_argument, nullptr, 'e'},
                                        {"threads", required_argument, nullptr, 't'},
                                        {"record", required_argument, nullptr, 'r'},
                                        {"sharded", no_argument, nullptr, 's'},
                                        {"deterministic", no_argument, nullptr, 'x'},
                                        {"bf16-wire", no_argument, nullptr, 'w'},
                                        {"int8-wire", no_argument, nullptr, 'i'},
                                        {"power-sgd", required_argument, nullptr, 'p'},
                                        {"elastic", no_argument, nullptr, 'l'},
                                        {"shrink", no_argument, nullptr, 'k'},
                                        {"seed", required_argument, nullptr, 'z'}}};
  Settings settings;
  bool understood = true;
  for (int found = 0; (found = getopt_long(argc, argv, "", options.data(), nullptr)) != -1;) {
    switch (found) {
      case 'd': settings.data = optarg; break;
      case 'e': settings.epochs = std::atoi(optarg); break;
      case 't': settings.threads = std::atoi(optarg); break;
      case 'r': settings.reducer.trace_folder = optarg; break;
      case 's': settings.reducer.sharded = true; break;
      case 'x': settings.reducer.deterministic = true; break;
      case 'w': settings.reducer.wire_dtype = gradsync::DType::bf16; break;
      case 'i': settings.reducer.wire_dtype = gradsync::DType::i8; break;
      case 'p': settings.power_sgd_rank = std::atoi(optarg); break;
      case 'z': settings.seed = static_cast<unsigned>(std::atoi(optarg)); break;
      case 'l': settings.recovery = settings.recovery.value_or(gradsync::Recovery::replace); break;
      case 'k': settings.recovery = gradsync::Recovery::shrink; break;
      default: understood = false;
    }
  }
  if (settings.recovery && (settings.threads || settings.power_sgd_rank > 0))
    throw std::runtime_error("--elastic needs ranks that are processes, and keeps no state of --power-sgd");
  if (understood && optind == argc && settings.epochs > 0 && settings.threads.value_or(1) > 0) return settings;
  throw std::runtime_error(
      "usage: fashion_mnist [--data FOLDER] [--epochs N] [--threads N] [--seed N] [--sharded] [--deterministic] "
      "[--bf16-wire | --int8-wire | --power-sgd RANK] [--record FOLDER] [--elastic [--shrink]]");
}

void train(const gradsync::ProcessGroup& group, const Settings& settings, const Dataset& training,
           const Dataset& test) {
  Trainer trainer(group, settings, training, test);
  for (std::int64_t step = 0; step < trainer.steps(); ++step) {
    trainer.compute(group, step);
    trainer.update(group.rank(), step);
  }
  if (group.rank() == 0) trainer.report(group.size());
}

void train_elastically(gradsync::Recovery recovery, const Settings& settings, const Dataset& training,
                       const Dataset& test) {
  // A rank that is stopped or cut off is noticed only by the timeout.
  gradsync::ElasticJob job({.init = {.timeout = std::chrono::seconds(10)}, .recovery = recovery});
  Trainer trainer(job.group(), settings, training, test);
  trainer.register_with(job);
  const bool reports = job.run(
      trainer.steps(), [&](const gradsync::Turn& turn) { trainer.compute(job.group(), turn.step); },
      [&](const gradsync::Turn& turn) { trainer.update(turn.rank, turn.step); });
  if (reports) trainer.report(job.group().size());
}

void run(const Settings& settings) {
  const Dataset training = Dataset::read(settings.data, "train");
  const Dataset test = Dataset::read(settings.data, "t10k");
  if (settings.recovery) return train_elastically(*settings.recovery, settings, training, test);
  if (!settings.threads) return train(gradsync::init(), settings, training, test);

  if (gradsync::launch().size > 1) throw std::runtime_error("--threads makes its own ranks, so it needs no launcher");
  const int size = *settings.threads;
  gradsync::InitOptions options;
  options.size = size;
  options.store = gradsync::memory_store();
  std::vector<std::future<void>> ranks;
  ranks.reserve(static_cast<std::size_t>(size));
  for (int rank = 0; rank < size; ++rank) {
    options.rank = rank;
    ranks.push_back(
        std::async(std::launch::async, [&, options] { train(gradsync::init(options), settings, training, test); }));
  }
  for (std::future<void>& rank : ranks) rank.get();
}

}  // namespace
}  // namespace fashion

int main(int argc, char** argv) {
  try {
    fashion::run(fashion::parse(argc, argv));
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
