// Streams a profile's JSON without holding it in memory. The parser is RapidJSON, because it is fast and tolerates the
// stray bytes and NaNs that profilers write.
#include "tools/cli/import/events.hpp"

#include <rapidjson/error/en.h>
#include <rapidjson/reader.h>
#include <zlib.h>

#include <array>
#include <filesystem>
#include <memory>
#include <system_error>
#include <utility>

#include "tools/cli/common/exit_status.hpp"
#include "tools/cli/import/names.hpp"
#include "tools/cli/import/raw_event.hpp"

namespace gradsync::cli {
namespace {

constexpr std::size_t kMaxValueBytes = std::size_t{64} << 20;
constexpr std::size_t kMaxBytes = std::size_t{64} << 30;
constexpr std::size_t kMaxKept = 100'000'000;
constexpr std::size_t kMaxNesting = 32;
constexpr std::size_t kMaxDimensions = 64;

// NOLINTBEGIN(readability-identifier-naming, readability-convert-member-functions-to-static): RapidJSON's interfaces
class GzipStream {
 public:
  using Ch = char;

  GzipStream(const std::string& path, const std::function<void(double)>& progress)
      : file_(gzopen(path.c_str(), "rbe"), gzclose), progress_(progress) {
    if (!file_) throw BadInput(std::generic_category().message(errno));
    std::error_code unknown;
    file_bytes_ = static_cast<double>(std::filesystem::file_size(path, unknown));
    refill();
    if (std::string_view(next_, end_).starts_with("\xEF\xBB\xBF")) Take(), Take(), Take();
    if (const std::string_view start(next_, end_); start.starts_with("\xFF\xFE") || start.starts_with("\xFE\xFF")) {
      throw BadInput("the file is UTF-16; save it as UTF-8");
    }
  }

  [[nodiscard]] char Peek() const { return *next_; }
  char Take() {
    const char taken = *next_;
    line_ += taken == '\n' ? 1 : 0;
    if (next_ == end_) return taken;
    if (++next_ == end_) refill();
    return taken;
  }
  [[nodiscard]] std::size_t Tell() const { return read_bytes_ - static_cast<std::size_t>(end_ - next_); }
  // RapidJSON requires these three, but calls them only when parsing in place.
  char* PutBegin() { return nullptr; }
  void Put(char /*unused*/) {}
  std::size_t PutEnd(char* /*unused*/) { return 0; }

  [[nodiscard]] std::size_t line() const { return line_; }
  [[nodiscard]] bool at_end() const { return next_ == end_; }
  void note_value() { value_end_bytes_ = read_bytes_; }

 private:
  void refill() {
    const int size = gzread(file_.get(), block_.data(), static_cast<unsigned>(block_.size() - 1));
    int status = Z_OK;
    gzerror(file_.get(), &status);
    if (size < 0)
      throw BadInput(status == Z_ERRNO ? std::generic_category().message(errno) : "the gzip data is damaged");
    next_ = block_.data();
    end_ = next_ + size;
    block_[static_cast<std::size_t>(size)] = '\0';
    read_bytes_ += static_cast<std::size_t>(size);
    if (read_bytes_ - value_end_bytes_ > kMaxValueBytes) {
      throw BadInput(fmt::format("a value is longer than the limit of {} MiB", kMaxValueBytes >> 20));
    }
    if (read_bytes_ > kMaxBytes) throw BadInput(fmt::format("it is longer than the limit of {} GiB", kMaxBytes >> 30));
    progress_(static_cast<double>(gzoffset(file_.get())) / std::max(file_bytes_, 1.0));
  }

  std::unique_ptr<gzFile_s, int (*)(gzFile)> file_;
  const std::function<void(double)>& progress_;
  std::vector<char> block_ = std::vector<char>((1 << 18) + 1);
  const char* next_ = nullptr;
  const char* end_ = nullptr;
  double file_bytes_ = 0;
  std::size_t read_bytes_ = 0;
  std::size_t value_end_bytes_ = 0;
  std::size_t line_ = 1;
};

/// Parses a rank or world size. Returns nothing for null, or for the -1 of a process outside any process group.
std::optional<int> parse_job_number(std::string_view key, std::string_view text) {
  const std::optional<std::int64_t> number = parse_integer(text);
  if (text.empty() || number == -1) return std::nullopt;
  if (!number || *number < 0 || *number > 1 << 20) {
    throw BadInput(fmt::format(R"(distributedInfo: "{}" must be a whole number from 0 to 2^20, not {:?})", key,
                               text.substr(0, 40)));
  }
  return static_cast<int>(*number);
}

class ProfileParser : public rapidjson::BaseReaderHandler<rapidjson::UTF8<>, ProfileParser> {
 public:
  enum class Until : std::uint8_t { end, recognised };

  ProfileParser(GzipStream& input, Events& events, TensorKinds& kinds, Until until)
      : input_(input), events_(events), kinds_(kinds), until_(until) {}

  rapidjson::ParseResult parse() {
    constexpr unsigned kFlags = rapidjson::kParseNumbersAsStringsFlag | rapidjson::kParseNanAndInfFlag |
                                rapidjson::kParseTrailingCommasFlag | rapidjson::kParseStopWhenDoneFlag;
    return rapidjson::Reader().Parse<kFlags>(input_, *this);
  }

  bool Default() { return value({}); }
  // Numbers arrive here too, as text.
  bool String(const char* text, rapidjson::SizeType size, bool /*copy*/) { return value({text, size}); }
  bool Key(const char* text, rapidjson::SizeType size, bool /*copy*/) {
    Level& level = levels_[depth_];
    level.next = place_of(level.place, {text, size});
    return true;
  }
  bool StartObject() { return open(false); }
  bool StartArray() { return open(true); }
  bool EndObject(rapidjson::SizeType /*members*/) {
    const bool is_event = levels_[depth_].place == Place::event;
    if (levels_[depth_].place == Place::attribute && attribute_name_ == "seq_id") event_.sequence = attribute_value_;
    // A bare list is a profile only if it has events.
    events_.is_profile = events_.is_profile || (is_event && !event_.phase.empty());
    if (is_event && keep_event(event_, events_, kinds_) && ++kept_ > kMaxKept) {
      throw BadInput(fmt::format("it has more events of backward and the device than the limit of {}", kMaxKept));
    }
    return EndArray(0);
  }
  bool EndArray(rapidjson::SizeType /*elements*/) {
    --depth_;
    return true;
  }

 private:
  /// The meaning of a JSON value, given by its position in the document.
  enum class Place : std::uint8_t {
    other,
    root,
    job,
    rank,
    world_size,
    event_list,
    event,
    details,
    attributes,
    attribute,
    text,
    shapes,
    shape,
    types,
    type
  };
  struct Level {
    Place place = Place::other;
    /// The place of the next value inside this object or array.
    Place next = Place::other;
  };

  Place text_field(std::string& field) {
    field_ = &field;
    return Place::text;
  }

  Place place_of(Place parent, std::string_view key) {
    if (parent == Place::root) {
      events_.is_execution_trace = events_.is_execution_trace || (key == "nodes" && !events_.is_profile);
      if (key == "distributedInfo") return Place::job;
      return key == (events_.is_execution_trace ? "nodes" : "traceEvents") ? Place::event_list : Place::other;
    }
    if (parent == Place::job && key == "rank") return Place::rank;
    if (parent == Place::job && key == "world_size") return Place::world_size;
    if (parent == Place::details) return place_in_details(key);
    if (parent == Place::attribute && key == "name") return text_field(attribute_name_);
    if (parent == Place::attribute && key == "value") return text_field(attribute_value_);
    return parent == Place::event ? place_in_event(key) : Place::other;
  }

  Place place_in_details(std::string_view key) {
    if (key == "Input Dims" || key == "Input dims" || key == "shapes") return Place::shapes;
    if (key == "Input type" || key == "types") return Place::types;
    if (key == "correlation") return text_field(event_.correlation);
    if (key == "Collective name") return text_field(event_.collective);
    return key == "Sequence number" ? text_field(event_.sequence) : Place::other;
  }

  Place place_in_event(std::string_view key) {
    if (key == "name") return text_field(event_.name);
    if (key == "cat") return text_field(event_.category);
    if (key == "ph") return text_field(event_.phase);
    if (key == (events_.is_execution_trace ? "id" : "ts")) return text_field(event_.time);
    if (key == "dur") return text_field(event_.duration);
    if (key == "tid") return text_field(event_.thread);
    if (key == "args" || key == "inputs") return Place::details;
    if (key == "seq_id") return text_field(event_.sequence);
    if (key == "attrs") return Place::attributes;
    if (key == "input_shapes") return Place::shapes;
    return key == "input_types" ? Place::types : Place::other;
  }

  /// Returns the place of the value that starts now. In a list of shapes, only the first input's is read.
  Place take_place() {
    input_.note_value();
    Level& level = levels_[depth_];
    return level.place == Place::shapes ? std::exchange(level.next, Place::other) : level.next;
  }

  bool open(bool is_array) {
    Place place = take_place();
    if (depth_ == kMaxNesting) throw BadInput(fmt::format("it is nested deeper than the limit of {}", kMaxNesting));
    if (place == Place::root && is_array) place = Place::event_list;
    Place next = Place::other;
    if (is_array && place == Place::event_list) next = Place::event;
    if (is_array && (place == Place::shapes || place == Place::shape)) next = Place::shape;
    if (is_array && place == Place::types) next = Place::type;
    if (is_array && place == Place::attributes) next = Place::attribute;
    events_.is_profile = events_.is_profile || (next == Place::event && depth_ > 0);
    if (place == Place::event) event_.clear();
    event_.has_shape = event_.has_shape || place == Place::shape;
    levels_[++depth_] = {place, next};
    return until_ == Until::end || !events_.is_profile;
  }

  bool value(std::string_view text) {
    const Place place = take_place();
    if (place == Place::text) *field_ = text;
    if (place == Place::shape && event_.shape.size() < kMaxDimensions)
      event_.shape.push_back(parse_integer(text).value_or(-1));
    if (place == Place::type) event_.add_type(text);
    if (place == Place::rank) events_.rank = parse_job_number("rank", text);
    if (place == Place::world_size) events_.world_size = parse_job_number("world_size", text);
    return true;
  }

  GzipStream& input_;
  Events& events_;
  TensorKinds& kinds_;
  Until until_;
  std::array<Level, kMaxNesting + 1> levels_{Level{Place::other, Place::root}};
  std::size_t depth_ = 0;
  RawEvent event_;
  std::string attribute_name_;
  std::string attribute_value_;
  std::string* field_ = nullptr;
  std::size_t kept_ = 0;
};
// NOLINTEND(readability-identifier-naming, readability-convert-member-functions-to-static)

void walk(GzipStream& input, Events& events, TensorKinds& kinds) {
  const rapidjson::ParseResult result = ProfileParser(input, events, kinds, ProfileParser::Until::end).parse();
  if (result.Code() == rapidjson::kParseErrorDocumentEmpty && input.at_end()) throw BadInput("the file is empty");
  if (result.IsError() && input.at_end()) throw BadInput("the file is cut short; was the profiler still writing it?");
  if (result.IsError())
    throw BadInput(fmt::format("this is not JSON, at byte {}: {}", result.Offset(), GetParseError_En(result.Code())));
  rapidjson::SkipWhitespace(input);
  if (events.is_profile && !input.at_end())
    throw BadInput("something follows the profile; give each one as a file of its own");
}

}  // namespace

Events read_events(const std::string& path, TensorKinds& kinds, const std::function<void(double)>& progress) {
  std::optional<GzipStream> input;
  try {
    Events events;
    walk(input.emplace(path, progress), events, kinds);
    name_hooks(events, kinds);
    return events;
  } catch (const BadInput& error) {
    throw BadInput(fmt::format("{}{}: {}", path, input ? fmt::format(":{}", input->line()) : "", error.what()));
  }
}

bool begins_as_profile(const std::string& path) {
  std::error_code missing;
  if (!std::filesystem::is_regular_file(path, missing)) return false;
  Events events;
  TensorKinds kinds;
  const std::function<void(double)> no_progress = [](double) {};
  try {
    GzipStream input(path, no_progress);
    ProfileParser(input, events, kinds, ProfileParser::Until::recognised).parse();
  } catch (const BadInput&) {
    return events.is_profile;
  }
  return events.is_profile;
}

}  // namespace gradsync::cli
