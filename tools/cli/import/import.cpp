#include "tools/cli/import/import.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <filesystem>

#include "tools/cli/common/exit_status.hpp"
#include "tools/cli/common/progress.hpp"
#include "tools/cli/common/report_json.hpp"
#include "tools/cli/common/report_text.hpp"
#include "tools/cli/import/trace_builder.hpp"

namespace gradsync::cli {
namespace {

/// Lists a folder's JSON files in natural order, so that rank2 comes before rank10.
std::vector<std::string> files_in(const std::string& folder) {
  std::vector<std::string> files;
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator(folder, error)) {
    const std::string name = entry.path().filename();
    if (name[0] != '.' && (name.ends_with(".json") || name.ends_with(".json.gz"))) files.push_back(entry.path());
  }
  if (files.empty())
    throw BadInput(fmt::format("{}: {}", folder, error ? error.message() : "the folder has no .json or .json.gz file"));
  std::ranges::sort(files,
                    [](const std::string& a, const std::string& b) { return strverscmp(a.c_str(), b.c_str()) < 0; });
  return files;
}

std::vector<Profile> read_profiles(const std::vector<std::string>& files, const ImportOptions& options,
                                   TensorKinds& kinds, Notices& notices) {
  const Progress progress;
  std::vector<Profile> profiles;
  for (std::size_t i = 0; i < files.size(); ++i) {
    Events events = read_events(files[i], kinds, [&](double share) {
      progress.show(fmt::format("reading file {} of {}: {:.0f}%", i + 1, files.size(), 100 * share));
    });
    if (events.is_profile) {
      profiles.push_back(find_passes(files[i], std::move(events), notices));
    } else if (std::ranges::count(options.profiles, files[i]) == 0) {
      notices.insert(fmt::format("{:?} is no profile, and was left out", files[i]));
    } else {
      throw BadInput(files[i] +
                     R"(: this is no PyTorch profile: it has neither "traceEvents" nor "nodes". Write one with )"
                     "the profiler's export_chrome_trace");
    }
  }
  if (profiles.empty()) throw BadInput(options.profiles[0] + ": the folder has no PyTorch profile");
  const auto lacks_times = [](const Profile& profile) { return profile.times == Times::none; };
  if (!std::ranges::all_of(profiles, lacks_times) && std::erase_if(profiles, lacks_times) > 0) {
    notices.insert("execution traces were left out, because the Kineto profiles beside them have times too");
  }
  return profiles;
}

std::string name_for(const std::string& path) {
  const std::string name = std::filesystem::absolute(path + "/").lexically_normal().parent_path().filename();
  return name.substr(0, std::min(name.find(".json"), name.find(".pt.trace")));
}

}  // namespace

void import_profiles(const ImportOptions& options) {
  std::vector<std::string> files;
  for (const std::string& path : options.profiles) {
    std::error_code missing;
    std::ranges::copy(std::filesystem::is_directory(path, missing) ? files_in(path) : std::vector{path},
                      std::back_inserter(files));
  }
  const OutputFile output("-o", options.output, files);
  // Catches `-o *.json`, where the user forgot the output name and the shell put a profile in its place.
  if (begins_as_profile(options.output))
    throw BadInput(fmt::format("-o: {} is a profile, and would be overwritten", options.output));
  TensorKinds kinds;
  Notices notices;
  std::vector<Profile> profiles = read_profiles(files, options, kinds, notices);
  const TraceBuilder builder(std::move(profiles), kinds, notices);
  output.write([&](const OutputFile::Append& append) { builder.write(name_for(options.profiles[0]), append); });

  for (const std::string& notice : notices) print_diagnostic("notice: " + notice);
  std::size_t elements = 0;
  for (const Parameter& parameter : builder.parameters()) elements += element_count(parameter);
  const std::size_t size_bytes = gradient_bytes(builder.parameters());
  if (options.json) {
    return print_report({{"output", options.output},
                         {"ranks", builder.ranks()},
                         {"steps", builder.steps()},
                         {"parameters", builder.parameters().size()},
                         {"elements", elements},
                         {"gradient_bytes", size_bytes},
                         {"times", kTimesNames.at(static_cast<std::size_t>(builder.times()))},
                         {"notices", notices}});
  }
  fmt::print("wrote {}: {} of {}; {} with {} ({})\n", options.output, counted(builder.steps(), "step"),
             counted(builder.ranks(), "rank"), counted(builder.parameters().size(), "gradient"),
             counted(elements, "element"), format_bytes(static_cast<double>(size_bytes)));
  flush_report();
}

}  // namespace gradsync::cli
