#include "instep/interpreter/primitives.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <map>

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include "instep/base/processor.h"
#include "instep/interpreter/elementwise.h"

namespace instep::interpreter {
namespace {

using hlo::DType;

// Wide enough that C++ does not promote it to a signed type, whose overflow is undefined.
template <class T>
using Wrapping = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;

template <class T>
auto wrapping(T x) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<Wrapping<T>>(x);
  } else {
    return x;
  }
}

// NaN wins, and +0.0 is above -0.0.
template <bool kMax, class T>
T extreme_of(T a, T b) {
  if constexpr (std::is_floating_point_v<T>) {
    const auto x = std::bit_cast<Wrapping<T>>(a);
    const auto y = std::bit_cast<Wrapping<T>>(b);
    const auto chosen = ((kMax ? a > b : a < b) | std::isnan(a)) ? x : y;
    return std::bit_cast<T>(a == b ? (kMax ? x & y : x | y) : chosen);
  } else {
    return kMax ? std::max(a, b) : std::min(a, b);
  }
}

template <class T>
bool is_minus_one(T x) {
  return std::is_signed_v<T> && x == static_cast<T>(-1);
}

template <class T>
bool shifts_all_out(T places) {
  return static_cast<std::make_unsigned_t<T>>(places) >= 8 * sizeof(T);
}

constexpr auto kAdd = [](auto a, auto b) { return wrapping(a) + wrapping(b); };
constexpr auto kSubtract = [](auto a, auto b) { return wrapping(a) - wrapping(b); };
constexpr auto kMultiply = [](auto a, auto b) { return wrapping(a) * wrapping(b); };
constexpr auto kNegate = [](auto x) { return -wrapping(x); };
constexpr auto kMaximum = [](auto a, auto b) { return extreme_of<true>(a, b); };
constexpr auto kMinimum = [](auto a, auto b) { return extreme_of<false>(a, b); };
constexpr auto kAnd = [](auto a, auto b) { return a & b; };
constexpr auto kOr = [](auto a, auto b) { return a | b; };
constexpr auto kXor = [](auto a, auto b) { return a ^ b; };
constexpr auto kNot = [](auto x) { return ~x; };
constexpr auto kLogicalNot = [](auto x) { return x ^ 1U; };
constexpr auto kEqual = [](auto a, auto b) { return a == b; };
constexpr auto kUnequal = [](auto a, auto b) { return a != b; };
constexpr auto kLess = [](auto a, auto b) { return a < b; };
constexpr auto kAtMost = [](auto a, auto b) { return a <= b; };
constexpr auto kDivide = [](auto a, auto b) { return a / b; };
constexpr auto kFloatAbs = [](auto x) { return std::abs(x); };
constexpr auto kFloatSign = []<class T>(T x) { return x > 0 ? T{1} : x < 0 ? T{-1} : x; };
constexpr auto kFloor = [](auto x) { return std::floor(x); };
constexpr auto kCeil = [](auto x) { return std::ceil(x); };
constexpr auto kRound = [](auto x) { return std::nearbyint(x); };
constexpr auto kSqrt = [](auto x) { return std::sqrt(x); };
constexpr auto kAbs = [](auto x) { return x < 0 ? -wrapping(x) : wrapping(x); };
constexpr auto kSign = [](auto x) { return int{x > 0} - int{x < 0}; };
// XLA defines what C++ leaves open.
constexpr auto kQuotient = []<class T>(T a, T b) {
  return b == 0            ? ~Wrapping<T>{0}
         : is_minus_one(b) ? -wrapping(a)
                           : wrapping(static_cast<T>(a / b));
};
constexpr auto kRemainder = []<class T>(T a, T b) {
  return b == 0 ? a : is_minus_one(b) ? T{0} : static_cast<T>(a % b);
};
constexpr auto kShiftLeft = [](auto a, auto b) { return shifts_all_out(b) ? 0 : wrapping(a) << b; };
constexpr auto kShiftRight = []<class T>(T a, T b) {
  return shifts_all_out(b) ? (std::is_signed_v<T> ? a >> (8 * sizeof(T) - 1) : 0) : a >> b;
};
constexpr auto kSame = [](auto x) { return x; };
constexpr auto kAsFloat = [](auto x) { return static_cast<float>(x); };
// NaN becomes zero.
template <class To>
constexpr auto kSaturate = []<class From>(From x) {
  using Limits = std::numeric_limits<To>;
  if (x >= static_cast<From>(Limits::max())) return Limits::max();
  if (x <= static_cast<From>(Limits::min())) return Limits::min();
  return std::isnan(x) ? To{0} : static_cast<To>(x);
};

template <Primitive kPrimitive>
void swapped(const void* const* operands, void* result, int64_t count) {
  kPrimitive(std::array{operands[1], operands[0]}.data(), result, count);
}

template <class T>
INSTEP_VECTORIZED void choose(const void* const* operands, void* result, int64_t count) {
  const auto* condition = static_cast<const uint8_t*>(operands[0]);
  const auto* a = static_cast<const T*>(operands[1]);
  const auto* b = static_cast<const T*>(operands[2]);
  auto* y = static_cast<T*>(result);
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    const T first = a[i];
    const T second = b[i];
    y[i] = condition[i] != 0 ? first : second;
  }
}

template <class T, auto kOp>
INSTEP_VECTORIZED void fold(const void* elements, void* results, int64_t rows, int64_t length) {
  constexpr int64_t kLanes = 16;
  for (int64_t row = 0; row < rows; ++row) {
    const T* x = static_cast<const T*>(elements) + row * length;
    int64_t next = 1;
    T total = x[0];
    if (length >= kLanes) {
      std::array<T, kLanes> lanes;
      std::copy_n(x, kLanes, lanes.begin());
      for (next = kLanes; next + kLanes <= length; next += kLanes) {
#pragma omp simd
        for (int64_t i = 0; i < kLanes; ++i) lanes[i] = static_cast<T>(kOp(lanes[i], x[next + i]));
      }
#pragma GCC unroll 4
      for (int64_t half = kLanes / 2; half > 0; half /= 2) {
#pragma omp simd
        for (int64_t i = 0; i < half; ++i)
          lanes[i] = static_cast<T>(kOp(lanes[i], lanes[half + i]));
      }
      total = lanes[0];
    }
    for (; next < length; ++next) total = static_cast<T>(kOp(total, x[next]));
    static_cast<T*>(results)[row] = total;
  }
}

template <class T, auto kOp>
constexpr Primitive kOne = map_one<T, T, kOp>;
template <class T, auto kOp>
constexpr Primitive kTwo = map_two<T, T, kOp>;
template <class T, auto kOp>
constexpr Primitive kTest = map_two<T, uint8_t, kOp>;

using Primitives = std::map<std::string_view, Primitive>;

// `Word` is the type for ops that ignore a sign.
template <class T, class Word>
Primitives of_numbers() {
  return {{"stablehlo.add", kTwo<Word, kAdd>},
          {"stablehlo.subtract", kTwo<Word, kSubtract>},
          {"stablehlo.multiply", kTwo<Word, kMultiply>},
          {"stablehlo.negate", kOne<Word, kNegate>},
          {"stablehlo.maximum", kTwo<T, kMaximum>},
          {"stablehlo.minimum", kTwo<T, kMinimum>},
          {"EQ", kTest<Word, kEqual>},
          {"NE", kTest<Word, kUnequal>},
          {"LT", kTest<T, kLess>},
          {"LE", kTest<T, kAtMost>},
          {"GT", swapped<kTest<T, kLess>>},
          {"GE", swapped<kTest<T, kAtMost>>}};
}

template <class T>
Primitives of_floats() {
  Primitives all = of_numbers<T, T>();
  all.insert({{"stablehlo.divide", kTwo<T, kDivide>},
              {"stablehlo.abs", kOne<T, kFloatAbs>},
              {"stablehlo.sign", kOne<T, kFloatSign>},
              {"stablehlo.floor", kOne<T, kFloor>},
              {"stablehlo.ceil", kOne<T, kCeil>},
              {"stablehlo.round_nearest_even", kOne<T, kRound>},
              {"stablehlo.sqrt", kOne<T, kSqrt>}});
  return all;
}

template <class T>
Primitives of_integers() {
  using Word = std::make_unsigned_t<T>;
  Primitives all = of_numbers<T, Word>();
  all.insert({{"stablehlo.divide", kTwo<T, kQuotient>},
              {"stablehlo.remainder", kTwo<T, kRemainder>},
              {"stablehlo.and", kTwo<Word, kAnd>},
              {"stablehlo.or", kTwo<Word, kOr>},
              {"stablehlo.xor", kTwo<Word, kXor>},
              {"stablehlo.not", kOne<Word, kNot>},
              {"stablehlo.shift_left", kTwo<Word, kShiftLeft>},
              {"stablehlo.shift_right_logical", kTwo<Word, kShiftRight>}});
  if constexpr (std::is_signed_v<T>) {
    all.insert({{"stablehlo.shift_right_arithmetic", kTwo<T, kShiftRight>},
                {"stablehlo.abs", kOne<T, kAbs>},
                {"stablehlo.sign", kOne<T, kSign>}});
  }
  return all;
}

Primitives of_bools() {
  Primitives all = of_integers<uint8_t>();
  all["stablehlo.add"] = all["stablehlo.or"];
  all["stablehlo.not"] = kOne<uint8_t, kLogicalNot>;
  return all;
}

// Through float32, rounding once. The planner does the same for all their other ops.
template <class T, auto kOp>
void in_float(const void* const* operands, void* result, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    static_cast<T*>(result)[i] = kOp(float{static_cast<const T*>(operands[0])[i]},
                                     float{static_cast<const T*>(operands[1])[i]});
  }
}

template <class T>
Primitives of_halves() {
  return {{"stablehlo.add", in_float<T, kAdd>},
          {"stablehlo.multiply", in_float<T, kMultiply>},
          {"stablehlo.maximum", in_float<T, kMaximum>},
          {"stablehlo.minimum", in_float<T, kMinimum>}};
}

template <Format kFormat>
void widen(const void* const* operands, void* result, int64_t count) {
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): it is only read.
  Elements(const_cast<void*>(operands[0]), kFormat).read(count, static_cast<float*>(result));
}

template <Format kFormat>
void narrow(const void* const* operands, void* result, int64_t count) {
  Elements(result, kFormat).write(static_cast<const float*>(operands[0]), count);
}

// Calls `action` with a number of that dtype, which is not a half. A bool is a byte.
template <class Action>
auto with_number(DType dtype, Action action) {
  if (dtype == DType::kF32) return action(float{});
  if (dtype == DType::kF64) return action(double{});
  return with_word(byte_size(dtype), [&]<class Word>(Word word) {
    return is_signed(dtype) ? action(std::make_signed_t<Word>{}) : action(word);
  });
}

}  // namespace

Primitive exact_primitive(std::string_view op, DType operands) {
  // In the order of hlo::DType.
  static const auto* tables = new std::array{of_bools(),
                                             of_integers<int8_t>(),
                                             of_integers<int16_t>(),
                                             of_integers<int32_t>(),
                                             of_integers<int64_t>(),
                                             of_integers<uint8_t>(),
                                             of_integers<uint16_t>(),
                                             of_integers<uint32_t>(),
                                             of_integers<uint64_t>(),
                                             of_halves<c10::Half>(),
                                             of_halves<c10::BFloat16>(),
                                             of_floats<float>(),
                                             of_floats<double>()};
  if (op == "stablehlo.select") {
    return with_word(byte_size(operands), []<class T>(T) -> Primitive { return choose<T>; });
  }
  const Primitives& table = tables->at(static_cast<size_t>(operands));
  const auto found = table.find(op);
  return found == table.end() ? nullptr : found->second;
}

Primitive conversion(DType from, DType to) {
  if (has_tuned_kernels() && from == DType::kF32 && is_half(to))
    return to == DType::kF16 ? narrow<Format::kHalf> : narrow<Format::kBFloat16>;
  if (has_tuned_kernels() && is_half(from) && to == DType::kF32)
    return from == DType::kF16 ? widen<Format::kHalf> : widen<Format::kBFloat16>;
  if (from == DType::kF32 && to == DType::kBF16) return map_one<float, c10::BFloat16, kSame>;
  if (from == DType::kF32 && to == DType::kF16) return map_one<float, c10::Half, kSame>;
  if (from == DType::kBF16 && to == DType::kF32) return map_one<c10::BFloat16, float, kAsFloat>;
  if (from == DType::kF16 && to == DType::kF32) return map_one<c10::Half, float, kAsFloat>;
  if (is_half(from) || is_half(to)) return nullptr;
  return with_number(from, [&]<class From>(From) {
    return with_number(to, []<class To>(To) -> Primitive {
      if constexpr (std::is_floating_point_v<To>) {
        return map_one<From, To, kSame>;
      } else if constexpr (std::is_floating_point_v<From>) {
        return map_one<From, To, kSaturate<To>>;
      } else {
        return map_one<From, std::make_unsigned_t<To>, kSame>;
      }
    });
  });
}

Fold fold_for(std::string_view op, DType dtype) {
  const auto of_type = [&]<class T>(T) -> Fold {
    if (op == "stablehlo.maximum") return fold<T, kMaximum>;
    if (op == "stablehlo.minimum") return fold<T, kMinimum>;
    return op == "stablehlo.add" && dtype != DType::kBool ? fold<T, kAdd> : nullptr;
  };
  if (dtype == DType::kF32) return of_type(float{});
  if (dtype == DType::kF64) return of_type(double{});
  if (dtype == DType::kI64) return of_type(int64_t{});
  return dtype == DType::kBool ? of_type(uint8_t{}) : nullptr;
}

}  // namespace instep::interpreter
