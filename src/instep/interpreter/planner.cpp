#include "instep/interpreter/planner.h"

#include <algorithm>

#include "instep/interpreter/arena.h"
#include "instep/interpreter/rules.h"

namespace instep::interpreter {
namespace {

using Kind = Routine::Place::Kind;

void find_largest(const Term* x, const View*& largest, int64_t& most,
                  std::vector<const Term*>& seen) {
  if (std::ranges::count(seen, x) > 0) return;
  seen.push_back(x);
  if (!x->view) {
    for (const Term* operand : x->operands) find_largest(operand, largest, most, seen);
    return;
  }
  int64_t count = 1;
  for (int64_t dim = 0; dim < x->type.rank(); ++dim) {
    if (x->view->strides[dim] != 0) count *= x->type.shape[dim];
  }
  if (count > most) std::tie(largest, most) = std::pair(&*x->view, count);
}

}  // namespace

Routine Planner::plan(const std::vector<hlo::Type>& types, const hlo::Block& block) {
  Planner planner(types);
  Terms operands;
  for (const int argument : block.arguments) {
    const hlo::Type& type = types[argument];
    const Area area{.place = {Kind::kGiven, planner.operand_count_++}, .bytes = type.bytes()};
    operands.push_back(planner.term(View::row_major(planner.add_area(area), type)));
  }
  std::vector<int> results;
  for (Term* result : planner.evaluate(block, operands)) {
    results.push_back(planner.give_out(result, planner.operand_count_ + std::ssize(results)));
  }
  for (const int result : results) {
    Area& area = planner.areas_[result];
    planner.routine_.updates_a_copy |= area.last_pass > area.first_pass;
    std::erase_if(area.sources,
                  [&](int source) { return planner.areas_[source].last_pass != area.first_pass; });
    planner.routine_.may_overwrite.push_back(std::move(area.sources));
  }
  if (results.size() == 1) planner.offer_sweep(results[0]);
  planner.place_scratch();
  for (const Area& area : planner.areas_) planner.routine_.areas.push_back(area.place);
  return std::move(planner.routine_);
}

Terms Planner::evaluate(const hlo::Block& block, const Terms& arguments) {
  const auto terms_of = [&](const std::vector<int>& values) {
    Terms terms;
    for (const int value : values) terms.push_back(values_[value]);
    return terms;
  };
  for (size_t i = 0; i < arguments.size(); ++i) values_[block.arguments[i]] = arguments[i];
  for (const hlo::Instruction& op : block.instructions) {
    Terms results;
    if (std::ranges::all_of(op.results,
                            [&](int i) { return hlo::element_count(types_[i].shape) == 0; })) {
      for (const int result : op.results) results.push_back(term(fresh(types_[result])));
    } else {
      results = rule_for(op.name)(*this, op, terms_of(op.operands));
    }
    for (size_t i = 0; i < results.size(); ++i) values_[op.results[i]] = results[i];
  }
  return terms_of(block.results);
}

int Planner::add_area(Area area) {
  areas_.push_back(std::move(area));
  return static_cast<int>(areas_.size()) - 1;
}

Term* Planner::term(View view) {
  return &terms_.emplace_back(Term{.type = view.type, .view = std::move(view)});
}

Term* Planner::constant(hlo::DType dtype, int64_t bits) {
  static_assert(std::endian::native == std::endian::little);
  const int area = add_area({.place = {Kind::kConstant, std::ssize(routine_.constants)}});
  routine_.constants.push_back(bits);
  return term({.area = area, .type = {.dtype = dtype}});
}

Term* Planner::lazy(hlo::Type type, Primitive primitive, const Terms& operands) {
  hlo::require(primitive != nullptr, "the interpreter lacks an op that gives ", type);
  return &terms_.emplace_back(Term{.type = std::move(type),
                                   .primitive = primitive,
                                   .operands = {operands.begin(), operands.end()}});
}

Term* Planner::apply(std::string_view op, Terms operands, hlo::DType result) {
  const hlo::Shape shape =
      std::ranges::max(operands, {}, [](const Term* x) { return x->type.rank(); })->type.shape;
  for (Term*& x : operands) {
    if (x->type.shape != shape) x = term(view_of(x).broadcast(shape, {}));
  }
  const hlo::DType dtype = operands.back()->type.dtype;
  if (is_half(dtype) && op != "stablehlo.select") {
    for (Term*& x : operands) x = convert(x, hlo::DType::kF32);
    return convert(apply(op, operands, is_half(result) ? hlo::DType::kF32 : result), result);
  }
  const Primitive exact = exact_primitive(op, dtype);
  const Approximation found = exact ? Approximation{exact} : approximation(op, dtype);
  Term* const made = lazy({result, shape}, found.primitive, operands);
  made->calls_libtorch = found.calls_libtorch;
  made->is_flushed = !exact || rounds(op);
  return made;
}

Term* Planner::convert(Term* x, hlo::DType dtype) {
  if (x->type.dtype == dtype) return x;
  const Primitive primitive = conversion(x->type.dtype, dtype);
  if (!primitive) return convert(convert(x, hlo::DType::kF32), dtype);
  Term* const made = lazy({dtype, x->type.shape}, primitive, {x});
  made->is_flushed = !is_float(x->type.dtype);
  return made;
}

View Planner::fresh(const hlo::Type& type, const hlo::Dims& order) {
  const int area = add_area({.place = {Kind::kScratch}, .bytes = type.bytes()});
  return order.empty() ? View::row_major(area, type) : View::packed(area, type, order);
}

View Planner::copy_of(Term* x, const hlo::Dims& order) {
  View copy = fresh(x->type, order);
  store(x, copy);
  return copy;
}

const View& Planner::view_of(Term* x, const hlo::Dims& order) {
  return x->view ? *x->view : x->view.emplace(copy_of(x, order));
}

View Planner::plain(Term* x) {
  const View& view = view_of(x);
  const bool is_aligned = view.offset % Arena::kAlignment == 0 && areas_[view.area].base < 0;
  return view.is_row_major() && is_aligned ? view : copy_of(x);
}

hlo::Dims Planner::order_of(const Term* x) {
  const View* largest = nullptr;
  int64_t most = -1;
  std::vector<const Term*> seen;
  find_largest(x, largest, most, seen);
  return largest ? largest->order() : hlo::dim_range(0, x->type.rank());
}

View Planner::moving(View view) {
  const int base = areas_[view.area].base;
  view.area = add_area({.place = {Kind::kMoving}, .base = base >= 0 ? base : view.area});
  return view;
}

bool Planner::covers_area(const View& view) const {
  return view.offset == 0 && view.type.bytes() == areas_[view.area].bytes;
}

std::vector<int> Planner::areas_of(const Loop& loop, int written) {
  std::vector<int> areas{written};
  for (const Walk& load : loop.loads()) areas.push_back(load.area());
  return areas;
}

void Planner::store(Term* x, const View& target) {
  if (target.count() == 0 || target.type.dtype == hlo::DType::kToken) return;
  const hlo::Dims order = target.order();
  Loop loop(*x, order);
  const Walk walk(target, order);
  if (Area& area = areas_[target.area]; area.first_pass < 0 && covers_area(target)) {
    // Each element is then read where it is written, and just before.
    const auto is_in_step = [&](const Walk& load) {
      return load.is_dense() && areas_[load.area()].bytes == target.count() * load.width();
    };
    for (const Walk& load : loop.loads()) {
      if (load.area() < operand_count_) area.in_step.push_back(load.area());
    }
    for (const Walk& load : loop.loads()) {
      const int base = areas_[load.area()].base;
      if (!is_in_step(load)) std::erase(area.in_step, base >= 0 ? base : load.area());
    }
    std::ranges::copy_if(area.in_step, std::back_inserter(area.sources),
                         [&](int operand) { return areas_[operand].bytes == area.bytes; });
  }
  const std::vector<int> areas = areas_of(loop, target.area);
  const auto shared = std::make_shared<const Loop>(std::move(loop));
  add(areas, [shared, walk](const Frame& frame) { shared->store(frame, walk); });
  if (target.count() <= Routine::Sweep::kPart || !covers_area(target) || !walk.is_dense()) return;
  last_sweep_ = {.count = target.count(),
                 .run = [shared, walk](const Frame& frame, int64_t begin, int64_t end) {
                   shared->store(frame, walk, begin, end);
                 }};
  swept_area_ = target.area;
}

void Planner::offer_sweep(int result) {
  const int last = static_cast<int>(routine_.passes.size()) - 1;
  if (swept_area_ != result || areas_[result].first_pass != last) return;
  for (const int operand : areas_[result].in_step) {
    if (areas_[operand].first_pass == last) last_sweep_.in_step.push_back(operand);
  }
  routine_.sweep = std::move(last_sweep_);
}

void Planner::add(const std::vector<int>& areas, Routine::Pass pass) {
  for (const int index : areas) {
    Area& area = areas_[areas_[index].base >= 0 ? areas_[index].base : index];
    area.last_pass = static_cast<int>(routine_.passes.size());
    if (area.first_pass < 0) area.first_pass = area.last_pass;
  }
  routine_.passes.push_back(std::move(pass));
}

// Scratch memory that holds just the result becomes the result's. Returns its area.
int Planner::give_out(Term* result, int64_t index) {
  const View& view = view_of(result);
  const bool is_ready =
      areas_[view.area].place.kind == Kind::kScratch && view.is_row_major() && covers_area(view);
  const int area = is_ready ? view.area : copy_of(result).area;
  areas_[area].place = {Kind::kGiven, index};
  return area;
}

void Planner::place_scratch() {
  // An area is taken at an even time, and given back at an odd one.
  std::vector<std::pair<int, Area*>> events;
  for (Area& area : areas_) {
    if (area.place.kind != Kind::kScratch || area.first_pass < 0) continue;
    events.insert(events.end(), {{2 * area.first_pass, &area}, {2 * area.last_pass + 1, &area}});
  }
  std::ranges::sort(events);
  Arena arena;
  for (const auto& [time, area] : events) {
    if (time % 2 == 0) {
      area->place.index = arena.take(area->bytes);
    } else {
      arena.give_back(area->place.index, area->bytes);
    }
  }
  routine_.scratch_bytes = arena.size();
}

}  // namespace instep::interpreter
