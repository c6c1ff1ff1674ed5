// Moving and reducing the pieces of a list of host buffers.
#pragma once

#include <span>
#include <vector>

#include "comm/device/host/reduce.hpp"
#include "comm/group/operation.hpp"

namespace gradsync::detail::host {

/// Copies the elements [begin, begin + count) of `data` into an array of type `wire`, and back.
inline void gather(Concatenation& data, std::size_t begin, std::size_t count, std::byte* to, DType wire) {
  data.for_each(begin, count,
                [&](const Buffer& piece, std::size_t offset) { convert(piece, to + (offset * size_of(wire)), wire); });
}

inline void scatter(std::byte* from, DType wire, Concatenation& data, std::size_t begin, std::size_t count) {
  data.for_each(begin, count, [&](const Buffer& piece, std::size_t offset) {
    convert({from + (offset * size_of(wire)), piece.count, wire}, piece.data, piece.dtype);
  });
}

/// Returns where the elements [begin, begin + count) of `data` are, if they lie in one buffer of type `wire`, or null.
inline std::byte* find_contiguous(Concatenation& data, std::size_t begin, std::size_t count, DType wire) {
  std::byte* found = nullptr;
  data.for_each(begin, count, [&](const Buffer& piece, std::size_t /*offset*/) {
    if (piece.count == count && piece.dtype == wire) found = bytes_of(piece);
  });
  return found;
}

/// Translates `operation` into the host kernel's `Reduction`, leaving its pointers and count unset.
inline Reduction reduce_params(const op::Reduction& operation, std::size_t ranks) {
  const Arithmetic& arithmetic = operation.arithmetic;
  const DType wire = arithmetic.wire_type(operation.dtype, Summation::at_owner);
  Reduction params{.from = wire,
                   .to = wire,
                   .op = arithmetic.op,
                   .divisor = arithmetic.divisor(static_cast<int>(ranks)),
                   .scale = arithmetic.scale};
  if (operation.weights == nullptr) return params;
  const std::span weights(operation.weights, ranks);
  if (std::ranges::any_of(weights, [](double weight) { return weight != 1; })) params.weights = weights;
  if (arithmetic.op == ReduceOp::mean) params.divisor = operation.weights[ranks] > 0 ? operation.weights[ranks] : 1;
  return params;
}

inline void reduce(Reduction params, std::span<const void* const> sources, std::span<void* const> destinations,
                   std::size_t count) {
  params.sources = sources;
  params.destinations = destinations;
  params.count = count;
  reduce(params);
}

/// Scratch memory only grows, so that a steady step allocates nothing.
inline std::byte* at_least(std::vector<std::byte>& scratch, std::size_t size_bytes) {
  if (scratch.size() < size_bytes) scratch.resize(size_bytes);
  return scratch.data();
}

}  // namespace gradsync::detail::host
