#pragma once

#include <deque>
#include <functional>
#include <string>
#include <vector>

#include "instep/hlo/type.h"

namespace instep::hlo {

class Builder;

// The result of an op. It is a small handle, valid as long as its builder.
class Value {
 public:
  Value() = default;
  Value(Builder& builder, int id) : builder_(&builder), id_(id) {}

  Builder& builder() const { return *builder_; }
  int id() const { return id_; }
  explicit operator bool() const { return builder_ != nullptr; }

  const Type& type() const;
  DType dtype() const { return type().dtype; }
  const Shape& shape() const { return type().shape; }
  int64_t rank() const { return type().rank(); }
  int64_t count() const { return element_count(shape()); }
  // A negative `dim` counts from the end.
  int64_t size(int64_t dim) const { return pick(shape(), {dim < 0 ? dim + rank() : dim})[0]; }

 private:
  Builder* builder_ = nullptr;
  int id_ = -1;
};

using Values = std::vector<Value>;

std::vector<Type> types_of(const Values& values);

// What passes need to know of a function's ops.
struct Traits {
  bool has_custom_call = false;
  // erf or tan, for which compilers have more than one formula.
  bool has_approximation = false;

  Traits& operator|=(const Traits& other) {
    has_custom_call |= other.has_custom_call;
    has_approximation |= other.has_approximation;
    return *this;
  }
};

// A finished function.
struct Function {
  // All that follows the name in a `func.func`.
  std::string definition;
  // The parameters that the results depend on, as indices in the order of their making. The
  // function takes these alone.
  std::vector<int> used_parameters;
  Traits traits;
};

// How much of its float32 operands a product keeps. On a TPU: 1, 3 or 6 bfloat16 passes. On a GPU:
// TF32 for the first two. The CPU keeps all.
enum class Precision : uint8_t { kDefault, kHigh, kHighest };

// Collects ops and prints them in MLIR's generic form. The typed ops are in ops.h.
class Builder {
 public:
  using Body = std::function<Values(const Values&)>;

  Builder() = default;
  Builder(const Builder&) = delete;
  Builder& operator=(const Builder&) = delete;

  Value parameter(Type type);

  void set_precision(Precision precision) { precision_ = precision; }
  // What to append to the attributes of a product of such operands.
  std::string precision_attribute(DType operands) const;

  // Appends one op. `attributes` is what goes between its braces.
  Values emit(std::string_view name, const Values& operands, const std::vector<Type>& results,
              const std::string& attributes = {}, const std::vector<std::string>& regions = {});

  // Prints a region for `emit`. Its body may use its arguments, and nothing from outside.
  std::string region(const std::vector<Type>& arguments, const Body& body);

  Function finish(const Values& results) const;

 private:
  friend class Value;

  struct Instruction {
    std::vector<int> operands;
    std::vector<int> results;
    std::string text;
    Traits traits;
  };

  Value fresh(Type type);
  // Prints the instructions that `results` need, marks the values that they use, and adds their
  // traits.
  std::string print(const std::vector<Instruction>& instructions, const Values& results,
                    std::string_view terminator, std::vector<bool>& used, Traits& traits) const;

  std::deque<Type> types_;
  Values parameters_;
  std::vector<Instruction> instructions_;
  // Those of the regions that the next op with regions will get.
  Traits region_traits_;
  Precision precision_ = Precision::kDefault;
};

// Attribute syntax.
std::string i64_attribute(int64_t value);
std::string array_attribute(std::span<const int64_t> values);
// A matrix of i64, given in row-major order.
std::string matrix_attribute(std::span<const int64_t> values, int64_t columns);

}  // namespace instep::hlo
