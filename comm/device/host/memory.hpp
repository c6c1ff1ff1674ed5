#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "comm/device/host/recode.hpp"
#include "comm/device/local_work.hpp"

namespace gradsync::detail::host {

/// Returns zeroed, page-aligned memory from mmap. Pages are committed only when they are first used.
std::shared_ptr<void> allocate(std::size_t size_bytes);

void copy_segments(std::span<const Segment> segments, DType dtype);

/// Returns the same 64-bit checksum of the buffer as the GPU kernel does (see `kernels::digest_term`).
std::uint64_t digest(const Buffer& buffer);

class HostWork final : public LocalWork {
 public:
  [[nodiscard]] Stream stream() const override { return {}; }
  void copy(std::span<const Segment> segments, DType dtype) const override { copy_segments(segments, dtype); }
  void copy_on(Stream /*stream*/, std::span<const Segment> segments, DType dtype) const override {
    copy(segments, dtype);
  }
  void weigh(std::span<const Segment> segments, DType dtype, double scale, const double* weight,
             const double* total) const override;
  void recode(std::span<const kernels::CodedSpan> spans, DType dtype,
              const kernels::Recoding& recoding) const override {
    for (const kernels::CodedSpan& span : spans) host::recode(span, dtype, recoding);
  }
  void sum_rows(const kernels::RowSum& sum, DType dtype) override;
  Buffer sum_squares(std::span<const Buffer> buffers) override;
  void digest(std::span<const Buffer> buffers, std::uint64_t* digests) override {
    std::ranges::transform(buffers, digests, host::digest);
  }

 private:
  double sum_ = 0;
  std::vector<const void*> rows_;
  std::vector<double> weights_;
};

}  // namespace gradsync::detail::host
