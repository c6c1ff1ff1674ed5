// Highway compiles the part in HWY_NAMESPACE once for each instruction set, and picks one at run time.
#include "comm/device/host/stream_copy.hpp"

#include <hwy/cache_control.h>

#include <algorithm>
#include <cstdint>
#include <cstring>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "comm/device/host/stream_copy.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace gradsync::detail::host::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

void stream_bytes(std::uint8_t* to, const std::uint8_t* from, std::size_t size_bytes) {
  const hn::ScalableTag<std::uint8_t> bytes;
  const std::size_t lanes = hn::Lanes(bytes);
  // Only whole, aligned vectors can be streamed.
  std::size_t done = std::min(size_bytes, (lanes - (reinterpret_cast<std::uintptr_t>(to) % lanes)) % lanes);
  std::memcpy(to, from, done);
  for (; size_bytes - done >= lanes; done += lanes) hn::Stream(hn::LoadU(bytes, from + done), bytes, to + done);
  std::memcpy(to + done, from + done, size_bytes - done);
  hwy::FlushStream();
}

}  // namespace gradsync::detail::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gradsync::detail::host {
namespace {

HWY_EXPORT(stream_bytes);

}  // namespace

void stream_copy(void* to, const void* from, std::size_t size_bytes) {
  HWY_DYNAMIC_DISPATCH(stream_bytes)(static_cast<std::uint8_t*>(to), static_cast<const std::uint8_t*>(from),
                                     size_bytes);
}

}  // namespace gradsync::detail::host
#endif
