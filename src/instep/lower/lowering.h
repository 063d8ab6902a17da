#pragma once

// How an op is defined: a function on hlo values whose parameters follow the op's schema.
//
//   Value dot(Value a, Value b) { return reduce_sum(a * b, {0}); }
//   INSTEP_LOWER("dot", dot);
//
// It runs once for each signature. The in-place and out= forms come from the schema. Parameters
// that it has no use for may be left off the end.
//
// A lowering must notice arguments that it cannot handle, with `require` or through an hlo rule,
// and need not explain them: the op then runs on the CPU, which either computes the result or
// raises eager PyTorch's own error.

#include <functional>
#include <optional>
#include <string>
#include <tuple>
#include <utility>

#include "instep/hlo/ops.h"
#include "instep/lower/context.h"
#include "instep/lower/dtype.h"

namespace instep::lower {

using namespace hlo;

struct Lowering {
  std::function<Values(Context&)> build;
  std::vector<Role> roles;
};

// By name and overload, such as "sum.dim_IntList". The namespace is aten unless one is given.
const std::vector<std::pair<std::string, Lowering>>& lowerings();
bool declare(std::string name, Lowering lowering);

// A Number that is a constant if it is a small power.
struct Exponent : Number {};

// How a parameter of each type gets its argument. Those not listed are constants.
template <class T>
struct Parameter {
  static constexpr Role kRole = Role::kConstant;
  static T get(Context& context, size_t i) { return context.arguments().values[i].to<T>(); }
};

// A tensor. Null for None.
template <>
struct Parameter<Value> {
  static constexpr Role kRole = Role::kConstant;
  static Value get(Context& context, size_t i) { return context.tensor(i); }
};

template <>
struct Parameter<Values> {
  static constexpr Role kRole = Role::kConstant;
  static Values get(Context& context, size_t i) { return context.tensors(i); }
};

template <>
struct Parameter<Number> {
  static constexpr Role kRole = Role::kInput;
  static Number get(Context& context, size_t i) { return context.number(i); }
};

template <>
struct Parameter<Exponent> {
  static constexpr Role kRole = Role::kExponent;
  static Exponent get(Context& context, size_t i) { return {context.number(i)}; }
};

template <>
struct Parameter<std::vector<Number>> {
  static constexpr Role kRole = Role::kSteady;
  static std::vector<Number> get(Context& context, size_t i) { return context.numbers(i); }
};

template <>
struct Parameter<DType> {
  static constexpr Role kRole = Role::kConstant;
  static DType get(Context& context, size_t i) {
    return dtype_of(context.arguments().values[i].toScalarType());
  }
};

template <>
struct Parameter<std::vector<bool>> {
  static constexpr Role kRole = Role::kConstant;
  static std::vector<bool> get(Context& context, size_t i) {
    std::vector<bool> flags;
    for (const auto& flag : context.arguments().values[i].toListRef())
      flags.push_back(flag.toBool());
    return flags;
  }
};

template <class T>
struct Parameter<std::optional<T>> {
  static constexpr Role kRole = Parameter<T>::kRole;
  static std::optional<T> get(Context& context, size_t i) {
    if (context.arguments().values[i].isNone()) return std::nullopt;
    return Parameter<T>::get(context, i);
  }
};

inline Values as_values(Value value) { return {value}; }
inline Values as_values(Values values) { return values; }

template <class Result, class... Parameters>
Lowering lowering_of(Result (*function)(Parameters...)) {
  const auto build = [function]<size_t... kIndex>(Context& context,
                                                  std::index_sequence<kIndex...> /*indices*/) {
    // Braces read the arguments in order, which keeps a fragment's text the same on any compiler.
    return as_values(
        std::apply(function, std::tuple<std::decay_t<Parameters>...>{
                                 Parameter<std::decay_t<Parameters>>::get(context, kIndex)...}));
  };
  return {.build =
              [build](Context& context) {
                return build(context, std::index_sequence_for<Parameters...>());
              },
          .roles = {Parameter<std::decay_t<Parameters>>::kRole...}};
}

#define INSTEP_DECLARE_LOWERING(name, ...)                       \
  [[maybe_unused]] const bool C10_ANONYMOUS_VARIABLE(declared) = \
      ::instep::lower::declare(name, __VA_ARGS__)

#define INSTEP_LOWER(name, ...) \
  INSTEP_DECLARE_LOWERING(name, ::instep::lower::lowering_of(+(__VA_ARGS__)))

// Helpers that most families need.

// A dimension as the user gave it, in [0, rank). A scalar counts as having one.
int64_t wrap_dim(int64_t dim, int64_t rank);
// `x` in the dtype that eager PyTorch would compute with. Null stays null.
Value widened(Value x);
void require_float(Value x);
// Null values pass.
void require_same_dtype(const Values& values);

}  // namespace instep::lower
