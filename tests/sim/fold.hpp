// Models the arithmetic of NCCL's sum, min, max and average. Products, custom operators and integer averages are not
// modelled.
#pragma once

#include <nccl.h>

#include <cstddef>
#include <span>

namespace gradsync::sim {

/// Reduces `terms`, each of `size_bytes`, in their order and with NCCL's arithmetic: every partial result is rounded to
/// the type, and an average first multiplies each term by 1/n rounded to the type. `result` may be one of the terms.
void fold(std::span<const std::byte* const> terms, std::size_t size_bytes, ncclDataType_t type, ncclRedOp_t op,
          std::byte* result);

}  // namespace gradsync::sim
