#include "comm/base/profiler_range.hpp"

#include <gradsync/config.hpp>

#if GRADSYNC_HAS_CUDA
#include <nvtx3/nvToolsExt.h>
#endif

namespace gradsync::detail {

#if GRADSYNC_HAS_CUDA
namespace {

nvtxDomainHandle_t profiler_domain() {
  static auto* const domain = nvtxDomainCreateA("gradsync");
  return domain;
}

}  // namespace

ProfilerRange::ProfilerRange(const Label& label) {
  nvtxEventAttributes_t attributes{};
  attributes.version = NVTX_VERSION;
  attributes.size = sizeof(attributes);
  attributes.messageType = NVTX_MESSAGE_TYPE_ASCII;
  attributes.message.ascii = label.what;
  attributes.payloadType = label.index < 0 ? NVTX_PAYLOAD_UNKNOWN : NVTX_PAYLOAD_TYPE_INT64;
  attributes.payload.llValue = label.index;
  nvtxDomainRangePushEx(profiler_domain(), &attributes);
}

ProfilerRange::~ProfilerRange() { nvtxDomainRangePop(profiler_domain()); }
#else
ProfilerRange::ProfilerRange(const Label& /*label*/) {}
ProfilerRange::~ProfilerRange() = default;
#endif

}  // namespace gradsync::detail
