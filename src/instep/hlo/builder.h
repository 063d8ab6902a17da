#pragma once

#include <deque>
#include <functional>
#include <string>
#include <vector>

#include "instep/hlo/function.h"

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

// Collects ops into a function. The typed ops are in ops.h.
class Builder {
 public:
  using Body = std::function<Values(const Values&)>;

  Builder() = default;
  Builder(const Builder&) = delete;
  Builder& operator=(const Builder&) = delete;
  virtual ~Builder() = default;

  Value parameter(Type type);

  void set_precision(Precision precision) { precision_ = precision; }
  // For a function that XLA's partitioner will get.
  void set_partitioned(bool is_so) { is_partitioned_ = is_so; }
  bool is_partitioned() const { return is_partitioned_; }
  bool is_in_region() const { return region_depth_ > 0; }
  // What to append to the attributes of a product of such operands.
  std::string precision_attribute(DType operands) const;

  // Appends one op. `name` is a literal. It is dropped if it has results, and none is used.
  Values emit(std::string_view name, const Values& operands, const std::vector<Type>& results,
              Attributes attributes = {}, std::vector<Block> regions = {});

  // Sets the weight of the latest op.
  void weigh(int64_t weight);
  // Sets its rule.
  void divide_by(std::string rule) { instructions_.back().rule = std::move(rule); }

  using Replace = std::function<Values(const Instruction&, Values, std::vector<Type> results)>;
  // Appends a function's ops, and returns its results. `replace` emits those that have a rule.
  Values include(const Function& function, const Values& arguments, const Replace& replace);

  // A region for `emit`. Its body may use its arguments, and nothing from outside.
  Block region(const std::vector<Type>& arguments, const Body& body);

  // Every float that a compiler might fold or merge with its neighbours passes through here.
  Value pin(Value x) { return region_depth_ == 0 ? pinned(x) : x; }

  Function finish(const Values& results) const;

 private:
  friend class Value;

  virtual Value pinned(Value x) { return x; }
  Value fresh(Type type);
  // Keeps the instructions that `results` need, and marks the values that those use.
  Block block_of(const std::vector<Instruction>& instructions, const Values& results,
                 std::vector<bool>& used) const;

  std::deque<Type> types_;
  Values parameters_;
  std::vector<Instruction> instructions_;
  int region_depth_ = 0;
  bool is_partitioned_ = false;
  Precision precision_ = Precision::kDefault;
};

}  // namespace instep::hlo
