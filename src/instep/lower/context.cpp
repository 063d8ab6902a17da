#include "instep/lower/context.h"

#include <algorithm>
#include <utility>

#include <ATen/core/Tensor.h>

#include "instep/hlo/ops.h"
#include "instep/interpreter/fragments.h"
#include "instep/lower/dtype.h"
#include "instep/lower/view.h"

namespace instep::lower {

using namespace hlo;

namespace {

using ItemKind = Arguments::Item::Kind;
using ParameterKind = graph::Parameter::Kind;
using SourceKind = Plan::NumberSource::Kind;

thread_local Context* current = nullptr;

View view_of(const at::Tensor& tensor, const Placement& placement) {
  // Merged dimensions could not each be divided. An offset that moves may not suit them apart.
  const bool keeps_dims = context().target().is_partitioned() && !placement.offset_moves;
  return {tensor.sizes(), tensor.strides(), tensor.storage_offset(),
          placement.storage_bytes / tensor.element_size(), keeps_dims};
}

// The same bytes as `count` elements of another dtype, cut or filled with zeros to fit.
Value reinterpret(Value x, DType dtype, int64_t count) {
  if (x.dtype() == dtype && x.count() == count) return x;
  const int64_t from = byte_size(x.dtype());
  const int64_t to = byte_size(dtype);
  x = pad(flatten(x), scalar_like(x, 0), {0}, {(count * to + from - 1) / from - x.count()});
  if (from < to) x = reshape(x, {count, to / from});
  return slice(flatten(bitcast(x, dtype)), {0}, {count});
}

}  // namespace

Range range_of(DType dtype) {
  if (dtype == DType::kBool || dtype == DType::kU64) return {.has_non_finite = true};
  if (is_integer(dtype)) {
    const double count = std::ldexp(1, 8 * static_cast<int>(byte_size(dtype)));
    return is_signed(dtype) ? Range{-count / 2, count / 2 - 1} : Range{0, count - 1};
  }
  double largest = std::numeric_limits<float>::max();
  if (dtype == DType::kF64) largest = std::numeric_limits<double>::max();
  if (dtype == DType::kF16) largest = std::numeric_limits<c10::Half>::max();
  if (dtype == DType::kBF16) largest = std::numeric_limits<c10::BFloat16>::max();
  return {-largest, largest, true};
}

Value Number::to(DType dtype, std::optional<Range> range) const {
  if (!range) range = range_of(dtype);
  if (input_ < 0) {
    require(range->admits(value_.toDouble()), "a number out of range");
    return value_.isFloatingPoint() ? hlo::constant(*context_, dtype, value_.toDouble())
                                    : integer_constant(*context_, dtype, value_.toLong());
  }
  DType carrier = is_float(dtype) ? arithmetic_dtype(dtype) : DType::kI64;
  if (dtype == DType::kBool && value_.isFloatingPoint()) carrier = DType::kF64;
  return convert(context_->number_input(carrier, {SourceKind::kArgument, input_, *range}), dtype);
}

std::optional<double> Number::constant() const {
  return input_ < 0 ? std::optional(value_.toDouble()) : std::nullopt;
}

Context& context() { return *current; }

Context::Context(const Arguments& arguments, std::span<const Placement> placements,
                 const target::Target& target)
    : arguments_(arguments),
      placements_(placements),
      target_(target),
      outer_(std::exchange(current, this)) {
  set_partitioned(target.is_partitioned());
}

Context::~Context() { current = outer_; }

Value Context::tensor(size_t argument, size_t element) {
  const Arguments::Item item = arguments_.items[arguments_.first_item[argument] + element];
  if (item.kind == ItemKind::kTensor) return read(item.index);
  if (item.kind == ItemKind::kOther) return {};
  const c10::IValue& value = arguments_.values[argument];
  const at::Tensor& host = (value.isList() ? value.toListRef()[element] : value).toTensor();
  return Number(*this, arguments_.numbers[item.index], item.index).to(dtype_of(host.scalar_type()));
}

Values Context::tensors(size_t argument) {
  Values values;
  const size_t count = arguments_.values[argument].toListRef().size();
  for (size_t i = 0; i < count; ++i) values.push_back(tensor(argument, i));
  return values;
}

bool Context::is_number(size_t argument) const {
  return arguments_.values[argument].isScalar() ||
         arguments_.items[arguments_.first_item[argument]].kind == ItemKind::kNumber;
}

Number Context::number(size_t argument) {
  const Arguments::Item item = arguments_.items[arguments_.first_item[argument]];
  if (item.kind == ItemKind::kNumber) return {*this, arguments_.numbers[item.index], item.index};
  return {*this, arguments_.values[argument].toScalar(), -1};
}

std::vector<Number> Context::numbers(size_t argument) {
  std::vector<Number> numbers;
  const Arguments::Item* item = arguments_.items.data() + arguments_.first_item[argument];
  for (const c10::IValue& element : arguments_.values[argument].toListRef()) {
    numbers.emplace_back(*this, element.toScalar(),
                         item->kind == ItemKind::kNumber ? item->index : -1);
    ++item;
  }
  return numbers;
}

Value Context::input(const Input& input) {
  return parameter(inputs_.emplace_back(input).parameter.type);
}

Value Context::number_input(DType dtype, Plan::NumberSource source) {
  return input({.parameter = {ParameterKind::kNumber, {.dtype = dtype}}, .number = source});
}

Value Context::offset_of(int tensor) {
  if (!placements_[tensor].offset_moves) return {};
  return number_input(DType::kI64, {SourceKind::kOffset, tensor});
}

Value Context::storage_as(int tensor, DType dtype) {
  const Placement& placement = placements_[tensor];
  const int64_t count = placement.storage_bytes / byte_size(dtype);
  Value& storage = storages_[placement.first_alias];
  if (!storage && placement.content) {
    storage = input({.parameter = {ParameterKind::kArray, *placement.content}, .tensor = tensor});
  }
  if (storage) return reinterpret(storage, dtype, count);
  // Uninitialized memory may hold anything; zeros cost nothing.
  const at::Tensor& view = *arguments_.tensors[tensor];
  const Shape shape = view.numel() == count
                          ? pick(view.sizes(), memory_order(view.sizes(), view.strides()))
                          : Shape{count};
  return broadcast_to(integer_constant(*this, dtype, 0), shape);
}

Value Context::read(int tensor) {
  const at::Tensor& view = *arguments_.tensors[tensor];
  const DType dtype = dtype_of(view.scalar_type());
  Value value;
  if (view.numel() == 0) {
    value = broadcast_to(integer_constant(*this, dtype, 0), view.sizes().vec());
  } else {
    const Value storage = storage_as(tensor, dtype);
    const Value offset = offset_of(tensor);
    value = view_of(view, placements_[tensor]).read(storage, offset);
    if (!offset) strided_[value.id()] = {storage, view.strides().vec(), view.storage_offset()};
  }
  tensor_of_.try_emplace(value.id(), tensor);
  return value;
}

Value Context::narrowed(Value x) const {
  if (x.dtype() != DType::kF32 || exact_.contains(x.id())) return x;
  return convert(convert(x, target_.narrowed_to), DType::kF32);
}

void Context::write(int tensor, Value value) {
  const at::Tensor& view = *arguments_.tensors[tensor];
  const DType dtype = dtype_of(view.scalar_type());
  require(value.shape() == view.sizes() &&
              c10::canCast(scalar_type_of(value.dtype()), view.scalar_type()),
          "cannot write ", value.type(), " to a tensor of ", view.scalar_type(), view.sizes());
  require(placements_[tensor].storage_bytes % byte_size(dtype) == 0, "a storage with a ragged end");
  if (view.numel() == 0) return;
  value = convert(value, dtype);
  if (!placements_[tensor].is_exact) value = narrowed(value);
  storages_[placements_[tensor].first_alias] =
      view_of(view, placements_[tensor]).write(storage_as(tensor, dtype), offset_of(tensor), value);
  written_.push_back(tensor);
}

void Context::update(Value argument, Value value) {
  const auto found = tensor_of_.find(argument.id());
  require(found != tensor_of_.end(), "only a tensor on the device can be written to");
  write(found->second, value);
}

Context::Strided Context::strided(Value x) const {
  const auto found = strided_.find(x.id());
  if (found != strided_.end()) return found->second;
  return {.storage = x, .strides = dense_strides(x.shape(), dim_range(0, x.rank()))};
}

Value Context::stored_in_order(Value output, Dims order) {
  orders_[output.id()] = std::move(order);
  return output;
}

void Context::add_check(Value culprits, Value valid, graph::Check check) {
  if (culprits.count() == 0) return;
  const Value passed = lowest(*this, DType::kI64);
  culprits = select(valid, passed, maximum(convert(culprits, DType::kI64), passed + 1));
  verdicts_.push_back(reshape(reduce_max(culprits, dim_range(0, culprits.rank())), {1}));
  checks_.push_back(std::move(check));
}

void Context::check_indices(Value indices, Bounds bounds) {
  if (indices.count() == 0) return;  // Each of `bounds_` stands for a check.
  const Value wide = convert(indices, DType::kI64);
  Value valid = (wide >= bounds.low) & (wide < bounds.end);
  if (bounds.ignored) {
    valid = valid | equal(wide, integer_constant(*this, DType::kI64, *bounds.ignored));
  }
  add_check(wide, valid, {bounds.complaint});
  if (const auto tensor = tensor_of_.find(indices.id()); tensor != tensor_of_.end()) {
    bounds_.emplace_back(tensor->second, std::move(bounds));
  }
}

void Context::check_values(Value valid, std::string complaint) {
  add_check(valid, valid, {.complaint = std::move(complaint), .is_about_index = false});
}

Value Context::random_state() {
  require(!std::exchange(is_random_, true), "an op has one random state");
  const Value key = number_input(DType::kI64, {SourceKind::kRandomKey});
  const Value counter = number_input(DType::kI64, {SourceKind::kRandomCounter});
  return bitcast(concatenate({reshape(key, {1}), reshape(counter, {1})}, 0), DType::kU64);
}

Value Context::seal(Value x) {
  if (!target_.seals_results || (x.dtype() != DType::kF32 && x.dtype() != DType::kF64)) return x;
  if (sealed_.contains(x.id())) return x;
  Value& zero = hidden_zeros_[x.dtype()];
  if (!zero) zero = input({.parameter = {ParameterKind::kHiddenZero, {.dtype = x.dtype()}}});
  x = sealed(x, zero);
  sealed_.insert(x.id());
  return x;
}

Value Context::token() {
  if (!token_) token_ = input({.parameter = {ParameterKind::kToken, kTokenType}});
  return token_;
}

void Context::meet(graph::Meeting meeting) {
  meeting_ = std::move(meeting);
  token();
}

Plan::Output Context::new_output(Value value, Values& results) const {
  const auto chosen = orders_.find(value.id());
  const Dims order = chosen != orders_.end() ? chosen->second : dim_range(0, value.rank());
  Plan::Output output{.kind = Plan::Output::Kind::kNew,
                      .dtype = scalar_type_of(value.dtype()),
                      .sizes = value.shape(),
                      .strides = dense_strides(value.shape(), order)};
  if (value.count() > 0) {
    output.index = static_cast<int>(results.size());
    results.push_back(transpose(narrowed(value), order));
  }
  return output;
}

Plan Context::finish(const Values& outputs) {
  Plan plan{.bounds = bounds_, .is_random = is_random_};
  Values results;
  const auto& returns = arguments_.schema.returns();
  if (!returns.empty() && is_written(returns[0])) {
    require(arguments_.items[0].kind == ItemKind::kTensor, "the tensor to write is on the CPU");
    write(0, outputs.at(0));
    plan.outputs.push_back({.kind = Plan::Output::Kind::kArgument, .index = 0});
  } else {
    for (const Value value : outputs) {
      plan.outputs.push_back(value ? new_output(value, results) : Plan::Output{});
    }
  }
  plan.written = written_;
  for (const auto& [alias, storage] : storages_) {
    const auto is_alias = [&, alias = alias](int t) { return placements_[t].first_alias == alias; };
    if (std::ranges::none_of(written_, is_alias)) continue;
    plan.writes.push_back({.tensor = alias, .result = static_cast<int>(results.size())});
    results.push_back(storage);
  }
  if (!is_random_ && !token_ && !stays_on_device_ &&
      std::ranges::none_of(results, [](Value result) { return is_float(result.dtype()); })) {
    int64_t largest = 0;
    for (const Value result : results) largest = std::max(largest, result.type().bytes());
    plan.exact_bytes = largest;
  }
  if (!results.empty() || token_ || (returns.empty() && !checks_.empty()))
    make_fragment(std::move(results), plan);
  return plan;
}

void Context::make_fragment(Values results, Plan& plan) {
  graph::Fragment fragment{.op = arguments_.schema.name(),
                           .results = types_of(results),
                           .checks = checks_,
                           .has_effect = static_cast<bool>(token_),
                           .meeting = meeting_};
  results.insert(results.end(), verdicts_.begin(), verdicts_.end());
  if (token_) results.push_back(token_);
  fragment.function = Builder::finish(results);
  if (target_.has_whole_kernels()) fragment.runner = interpreter::runner_for(fragment.function);
  for (const int used : fragment.function.used_parameters) {
    const Input& input = inputs_[used];
    fragment.parameters.push_back(input.parameter);
    if (input.parameter.kind == ParameterKind::kArray) plan.arrays.push_back(input.tensor);
    if (input.parameter.kind == ParameterKind::kNumber) plan.numbers.push_back(input.number);
  }
  plan.fragment = graph::intern(std::move(fragment));
}

}  // namespace instep::lower
