#pragma once

#include <cstdint>
#include <optional>
#include <ostream>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "instep/base/elements.h"
#include "instep/base/text.h"

namespace instep::hlo {

enum class DType : uint8_t {
  kBool,
  kI8,
  kI16,
  kI32,
  kI64,
  kU8,
  kU16,
  kU32,
  kU64,
  kF16,
  kBF16,
  kF32,
  kF64,
  kToken,
  // Only inside a Fourier transform.
  kComplex64,
  kComplex128,
};

constexpr bool is_signed(DType dtype) { return dtype >= DType::kI8 && dtype <= DType::kI64; }
constexpr bool is_unsigned(DType dtype) { return dtype >= DType::kU8 && dtype <= DType::kU64; }
constexpr bool is_integer(DType dtype) { return is_signed(dtype) || is_unsigned(dtype); }
constexpr bool is_float(DType dtype) { return dtype >= DType::kF16 && dtype <= DType::kF64; }
constexpr bool is_half(DType dtype) { return dtype == DType::kF16 || dtype == DType::kBF16; }

// For the dtypes that are computed in float32.
constexpr std::optional<Format> float_format(DType dtype) {
  if (dtype == DType::kBF16) return Format::kBFloat16;
  if (dtype == DType::kF16) return Format::kHalf;
  return dtype == DType::kF32 ? std::optional(Format::kFloat) : std::nullopt;
}

int64_t byte_size(DType dtype);
std::ostream& operator<<(std::ostream& out, DType dtype);

using Shape = std::vector<int64_t>;
// Indices of dimensions, each in [0, rank).
using Dims = std::vector<int64_t>;

int64_t element_count(std::span<const int64_t> shape);
// The dimensions [begin, end).
Dims dim_range(int64_t begin, int64_t end);
// The dimensions below `rank` that are not among `dims`, in order.
Dims other_dims(int64_t rank, const Dims& dims);
// items[dims[0]], items[dims[1]], ...
Shape pick(std::span<const int64_t> items, const Dims& dims);
Dims inverse(const Dims& permutation);
// NumPy's rule.
Shape broadcast_shapes(const Shape& a, const Shape& b);

struct Type {
  DType dtype = DType::kF32;
  Shape shape;

  int64_t rank() const { return std::ssize(shape); }
  int64_t bytes() const { return element_count(shape) * byte_size(dtype); }
  bool operator==(const Type&) const = default;
};

inline const Type kTokenType{.dtype = DType::kToken};

// As StableHLO writes it: tensor<2x3xf32>.
std::ostream& operator<<(std::ostream& out, const Type& type);

// An op was given operands that its rule does not admit.
class RuleError : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

template <class... Parts>
void require(bool condition, const Parts&... why) {
  if (!condition) throw RuleError(text(why...));
}

}  // namespace instep::hlo
