#include "instep/transport/reduce.h"

#include <algorithm>
#include <array>
#include <type_traits>

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include "instep/base/vectorized.h"

namespace instep::transport {
namespace {

template <class T>
constexpr bool kIsNarrowFloat = std::is_same_v<T, c10::Half> || std::is_same_v<T, c10::BFloat16>;

template <Reduce kOp, class T>
T combine(T a, T b) {
  // `b != b` makes a NaN win, as in eager PyTorch.
  if constexpr (kOp == Reduce::kMin)
    return b < a || b != b ? b : a;  // NOLINT(misc-redundant-expression)
  if constexpr (kOp == Reduce::kMax)
    return b > a || b != b ? b : a;  // NOLINT(misc-redundant-expression)
  if constexpr (std::is_integral_v<T>) {
    // Unsigned, so that an overflow wraps.
    const auto x = static_cast<uint64_t>(a);  // NOLINT(bugprone-signed-char-misuse)
    const auto y = static_cast<uint64_t>(b);  // NOLINT(bugprone-signed-char-misuse)
    if constexpr (kOp == Reduce::kAnd) return static_cast<T>(x & y);
    if constexpr (kOp == Reduce::kOr) return static_cast<T>(x | y);
    if constexpr (kOp == Reduce::kXor) return static_cast<T>(x ^ y);
    return static_cast<T>(kOp == Reduce::kProduct ? x * y : x + y);
  } else {
    return kOp == Reduce::kProduct ? a * b : a + b;
  }
}

template <Reduce kOp, class T>
[[gnu::always_inline]] inline void reduce_as(std::span<const std::byte* const> sources,
                                             std::byte* destination, int64_t count) {
  using Wide = std::conditional_t<kIsNarrowFloat<T>, float, T>;
  const auto source = [&](size_t rank) { return reinterpret_cast<const T*>(sources[rank]); };
  const auto divisor = static_cast<Wide>(sources.size());
  T* output = reinterpret_cast<T*>(destination);
  // Tiles that stay in the first cache.
  constexpr int64_t kTile = 1024;
  std::array<Wide, kTile> totals;
  for (int64_t start = 0; start < count; start += kTile) {
    const int64_t size = std::min(kTile, count - start);
    const T* first = source(0) + start;
#pragma omp simd
    for (int64_t i = 0; i < size; ++i) totals[i] = static_cast<Wide>(first[i]);
    for (size_t rank = 1; rank < sources.size(); ++rank) {
      const T* next = source(rank) + start;
#pragma omp simd
      for (int64_t i = 0; i < size; ++i)
        totals[i] = combine<kOp>(totals[i], static_cast<Wide>(next[i]));
    }
#pragma omp simd
    for (int64_t i = 0; i < size; ++i) {
      if constexpr (kOp == Reduce::kMean) totals[i] /= divisor;
      output[start + i] = static_cast<T>(totals[i]);
    }
  }
}

template <class T>
[[gnu::always_inline]] inline void reduce_as(Reduce op, std::span<const std::byte* const> sources,
                                             std::byte* destination, int64_t count) {
  if (op == Reduce::kSum) return reduce_as<Reduce::kSum, T>(sources, destination, count);
  if (op == Reduce::kProduct) return reduce_as<Reduce::kProduct, T>(sources, destination, count);
  if (op == Reduce::kMin) return reduce_as<Reduce::kMin, T>(sources, destination, count);
  if (op == Reduce::kMax) return reduce_as<Reduce::kMax, T>(sources, destination, count);
  if constexpr (std::is_integral_v<T>) {
    if (op == Reduce::kAnd) return reduce_as<Reduce::kAnd, T>(sources, destination, count);
    if (op == Reduce::kOr) return reduce_as<Reduce::kOr, T>(sources, destination, count);
    reduce_as<Reduce::kXor, T>(sources, destination, count);
  } else {
    reduce_as<Reduce::kMean, T>(sources, destination, count);
  }
}

// Gradients come in these two, so they get the processor's widest vectors.
INSTEP_VECTORIZED void reduce_gradients(Reduce op, hlo::DType dtype,
                                        std::span<const std::byte* const> sources,
                                        std::byte* destination, int64_t count) {
  if (dtype == hlo::DType::kF32) return reduce_as<float>(op, sources, destination, count);
  reduce_as<c10::BFloat16>(op, sources, destination, count);
}

Reduce for_bools(Reduce op) {
  if (op == Reduce::kSum) return Reduce::kOr;
  return op == Reduce::kProduct ? Reduce::kAnd : op;
}

}  // namespace

void reduce(Reduce op, hlo::DType dtype, std::span<const std::byte* const> sources,
            std::byte* destination, int64_t count) {
  using hlo::DType;
  switch (dtype) {
    case DType::kBool:
      return reduce_as<uint8_t>(for_bools(op), sources, destination, count);
    case DType::kI8:
      return reduce_as<int8_t>(op, sources, destination, count);
    case DType::kI16:
      return reduce_as<int16_t>(op, sources, destination, count);
    case DType::kI32:
      return reduce_as<int32_t>(op, sources, destination, count);
    case DType::kI64:
      return reduce_as<int64_t>(op, sources, destination, count);
    case DType::kU8:
      return reduce_as<uint8_t>(op, sources, destination, count);
    case DType::kU16:
      return reduce_as<uint16_t>(op, sources, destination, count);
    case DType::kU32:
      return reduce_as<uint32_t>(op, sources, destination, count);
    case DType::kU64:
      return reduce_as<uint64_t>(op, sources, destination, count);
    case DType::kF16:
      return reduce_as<c10::Half>(op, sources, destination, count);
    case DType::kF64:
      return reduce_as<double>(op, sources, destination, count);
    case DType::kBF16:
    case DType::kF32:
      return reduce_gradients(op, dtype, sources, destination, count);
    case DType::kToken:
    case DType::kComplex64:
    case DType::kComplex128:
      return;
  }
}

}  // namespace instep::transport
