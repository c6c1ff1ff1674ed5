#pragma once

#include <gradsync/buffer.hpp>

#include "cuda_kernels/quantization.hpp"

namespace gradsync::detail::host {

/// Encodes, sums or decodes a span of f32, f16 or bf16 for the 8-bit wire, with the same bits as the GPU's kernel.
void recode(const kernels::CodedSpan& span, DType dtype, const kernels::Recoding& recoding);

}  // namespace gradsync::detail::host
