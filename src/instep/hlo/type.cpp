#include "instep/hlo/type.h"

#include <algorithm>
#include <array>
#include <functional>
#include <numeric>

namespace instep::hlo {
namespace {

struct DTypeFacts {
  std::string_view name;
  int64_t bytes;
};

const DTypeFacts& facts(DType dtype) {
  static constexpr auto kFacts = std::to_array<DTypeFacts>({
      {"i1", 1},
      {"i8", 1},
      {"i16", 2},
      {"i32", 4},
      {"i64", 8},
      {"ui8", 1},
      {"ui16", 2},
      {"ui32", 4},
      {"ui64", 8},
      {"f16", 2},
      {"bf16", 2},
      {"f32", 4},
      {"f64", 8},
      {"!stablehlo.token", 0},
      {"complex<f32>", 8},
      {"complex<f64>", 16},
  });
  return kFacts.at(static_cast<size_t>(dtype));
}

}  // namespace

int64_t byte_size(DType dtype) { return facts(dtype).bytes; }

std::ostream& operator<<(std::ostream& out, DType dtype) { return out << facts(dtype).name; }

std::ostream& operator<<(std::ostream& out, const Type& type) {
  if (type.dtype == DType::kToken) return out << type.dtype;
  out << "tensor<";
  for (const int64_t size : type.shape) out << size << 'x';
  return out << type.dtype << '>';
}

int64_t element_count(std::span<const int64_t> shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

Dims dim_range(int64_t begin, int64_t end) {
  Dims dims(std::max<int64_t>(end - begin, 0));
  std::iota(dims.begin(), dims.end(), begin);
  return dims;
}

Dims other_dims(int64_t rank, const Dims& dims) {
  Dims others = dim_range(0, rank);
  std::erase_if(others, [&](int64_t dim) { return std::ranges::count(dims, dim) > 0; });
  require(std::ssize(others) + std::ssize(dims) == rank, "[", join(dims),
          "] are not distinct dimensions of an array of rank ", rank);
  return others;
}

Shape pick(std::span<const int64_t> items, const Dims& dims) {
  Shape picked;
  for (const int64_t dim : dims) {
    require(dim >= 0 && dim < std::ssize(items), "no dimension ", dim, " in rank ", items.size());
    picked.push_back(items[dim]);
  }
  return picked;
}

Dims inverse(const Dims& permutation) {
  Dims inverted(permutation.size());
  for (int64_t i = 0; i < std::ssize(permutation); ++i) inverted.at(permutation[i]) = i;
  return inverted;
}

Shape broadcast_shapes(const Shape& a, const Shape& b) {
  Shape shape = a.size() >= b.size() ? a : b;
  const Shape& shorter = a.size() >= b.size() ? b : a;
  auto size = shape.rbegin();
  for (auto other = shorter.rbegin(); other != shorter.rend(); ++other, ++size) {
    require(*size == *other || *size == 1 || *other == 1, "shapes [", join(a), "] and [", join(b),
            "] do not broadcast");
    if (*size == 1) *size = *other;
  }
  return shape;
}

}  // namespace instep::hlo
