#include <gradsync/buffer.hpp>

#include <array>

#include "comm/base/reject.hpp"

namespace gradsync {
namespace {

struct Traits {
  std::string_view name;
  std::size_t size;
};

const Traits& traits_of(DType dtype) {
  static constexpr std::array<Traits, 7> kTraits{
      {{"f64", 8}, {"f32", 4}, {"f16", 2}, {"bf16", 2}, {"i64", 8}, {"i32", 4}, {"u8", 1}}};
  const auto index = static_cast<std::size_t>(dtype);
  if (index >= kTraits.size()) detail::reject("{} is not a DType", index);
  return kTraits[index];
}

}  // namespace

std::size_t size_of(DType dtype) { return traits_of(dtype).size; }
std::string_view name_of(DType dtype) { return traits_of(dtype).name; }

}  // namespace gradsync
