#pragma once

#include <map>
#include <set>
#include <span>

#include "instep/hlo/builder.h"
#include "instep/lower/arguments.h"
#include "instep/lower/plan.h"
#include "instep/target/target.h"

namespace instep::lower {

class Context;

// The numbers that convert to a dtype.
Range range_of(hlo::DType dtype);

// A Python number, or a tensor of rank 0 on the CPU.
class Number {
 public:
  Number(Context& context, c10::Scalar value, int input)
      : context_(&context), value_(std::move(value)), input_(input) {}

  // Converts straight from the number, so a divisor is never rounded to bf16 on its way.
  // The op is refused if it does not fit the dtype, or the range where one is given.
  hlo::Value to(hlo::DType dtype, std::optional<Range> range = {}) const;
  c10::ScalarType type() const { return value_.type(); }
  // Its value, if the signature holds it.
  std::optional<double> constant() const;

 private:
  Context* context_;
  c10::Scalar value_;
  int input_;
};

// The state of one run of a lowering.
class Context : public hlo::Builder {
 public:
  // A tensor as a kernel can address it without a copy.
  struct Strided {
    hlo::Value storage;
    hlo::Shape strides;
    int64_t offset = 0;
  };

  Context(const Arguments& arguments, std::span<const Placement> placements,
          const target::Target& target);
  ~Context() override;

  const target::Target& target() const { return target_; }
  const Arguments& arguments() const { return arguments_; }

  // Null for None.
  hlo::Value tensor(size_t argument, size_t element = 0);
  hlo::Values tensors(size_t argument);
  Number number(size_t argument);
  std::vector<Number> numbers(size_t argument);
  bool is_number(size_t argument) const;

  // The strides that a tensor argument has, and those of a contiguous array for any other value.
  Strided strided(hlo::Value x) const;
  // Lays an output out in memory with its dimensions in this order. They are contiguous otherwise.
  hlo::Value stored_in_order(hlo::Value output, hlo::Dims order);
  // Spares an output that only a derivative reads from the target's narrowing.
  void keep_exact(hlo::Value output) { exact_.insert(output.id()); }
  // Writes to a tensor argument.
  void update(hlo::Value argument, hlo::Value value);

  // Raises IndexError, at the user's line, for an index out of bounds. Pass the argument as it
  // came, so that the host can check indices that it has.
  void check_indices(hlo::Value indices, Bounds bounds);
  // Makes the step raise RuntimeError, for values that eager PyTorch would refuse.
  void check_values(hlo::Value valid, std::string complaint);
  // A fresh state for hlo::random_bits, from the call's generator.
  hlo::Value random_state();
  // Equal to `x`, but XLA cannot merge the ops before it with those after, as it would turn a
  // product and a sum into one rounding. So the bits of a result do not depend on where steps end.
  hlo::Value seal(hlo::Value x);

  // Makes this op an effect: it runs once, in program order, even if its results are dropped.
  hlo::Value token();
  void set_token(hlo::Value token) { token_ = token; }
  // Makes it an effect that all replicas launch together.
  void meet(graph::Meeting meeting);
  // Even if the host could compute it.
  void keep_on_device() { stays_on_device_ = true; }

  Plan finish(const hlo::Values& outputs);

 private:
  friend class Number;

  struct Input {
    graph::Parameter parameter;
    int tensor = 0;
    Plan::NumberSource number{};
  };

  // The interpreter rounds after each op, so XLA must too.
  hlo::Value pinned(hlo::Value x) override { return target_.has_kernels ? seal(x) : x; }
  hlo::Value input(const Input& input);
  hlo::Value number_input(hlo::DType dtype, Plan::NumberSource source);
  hlo::Value read(int tensor);
  void add_check(hlo::Value culprits, hlo::Value valid, graph::Check check);
  hlo::Value storage_as(int tensor, hlo::DType dtype);
  hlo::Value offset_of(int tensor);
  hlo::Value narrowed(hlo::Value x) const;
  void write(int tensor, hlo::Value value);
  Plan::Output new_output(hlo::Value value, hlo::Values& results) const;
  void make_fragment(hlo::Values results, Plan& plan);

  const Arguments& arguments_;
  std::span<const Placement> placements_;
  target::Target target_;
  Context* outer_;

  std::vector<Input> inputs_;
  // By first alias: what each storage holds, and whether that has changed.
  std::map<int, hlo::Value> storages_;
  std::vector<int> written_;
  // By the id of a value.
  std::map<int, int> tensor_of_;
  std::map<int, Strided> strided_;
  std::map<int, hlo::Dims> orders_;
  std::set<int> sealed_;
  std::set<int> exact_;
  std::map<hlo::DType, hlo::Value> hidden_zeros_;
  hlo::Values verdicts_;
  std::vector<graph::Check> checks_;
  std::vector<std::pair<int, Bounds>> bounds_;
  hlo::Value token_;
  std::optional<graph::Meeting> meeting_;
  bool is_random_ = false;
  bool stays_on_device_ = false;
};

// That of the lowering which is running on this thread.
Context& context();

}  // namespace instep::lower
