#include <algorithm>
#include <numeric>

#include "instep/interpreter/rules.h"

namespace instep::interpreter::rules {
namespace {

// The block of that shape at `starts`, which are clamped to keep it inside.
View block_at(Planner& planner, const View& whole, std::span<Term* const> starts,
              const hlo::Shape& shape) {
  View block = planner.moving(whole);
  block.type.shape = shape;
  std::vector<int> areas{whole.area};
  std::vector<View> places;
  for (Term* start : starts) {
    areas.push_back(
        places.emplace_back(planner.view_of(planner.convert(start, hlo::DType::kI64))).area);
  }
  planner.add(areas, [=](const Frame& frame) {
    std::byte* address = frame.areas[whole.area];
    for (size_t dim = 0; dim < places.size(); ++dim) {
      const int64_t start = *reinterpret_cast<const int64_t*>(frame.at(places[dim]));
      const int64_t last = whole.type.shape[dim] - block.type.shape[dim];
      address += std::clamp<int64_t>(start, 0, last) * whole.strides[dim];
    }
    frame.areas[block.area] = address;
  });
  return block;
}

}  // namespace

Terms iota(Planner& planner, const hlo::Instruction& op, const Terms& /*operands*/) {
  const hlo::Type& type = planner.result_of(op);
  const int64_t dim = op.integer("iota_dimension");
  const View places = planner.fresh({hlo::DType::kI64, {type.shape[dim]}});
  planner.add({places.area}, [places](const Frame& frame) {
    auto* first = reinterpret_cast<int64_t*>(frame.at(places));
    std::iota(first, first + places.count(), int64_t{0});
  });
  Term* const line = planner.convert(planner.term(places), type.dtype);
  return {planner.term(planner.view_of(line).broadcast(type.shape, {dim}))};
}

Terms reshape(Planner& planner, const hlo::Instruction& op, const Terms& operands) {
  const hlo::Type& type = planner.result_of(op);
  if (auto view = planner.view_of(operands[0]).reshaped(type.shape))
    return {planner.term(*std::move(view))};
  return {planner.term(View::row_major(planner.copy_of(operands[0]).area, type))};
}

// A lowering ends by turning its result to the order in which it is stored.
Terms transpose(Planner& planner, const hlo::Instruction& op, const Terms& operands) {
  const hlo::Dims& permutation = op.list("permutation");
  return {planner.term(planner.view_of(operands[0], permutation).transposed(permutation))};
}

Terms reverse(Planner& planner, const hlo::Instruction& op, const Terms& operands) {
  View view = planner.view_of(operands[0]);
  for (const int64_t dim : op.list("dimensions")) {
    view = view.sliced(dim, view.type.shape[dim] - 1, view.type.shape[dim], -1);
  }
  return {planner.term(view)};
}

Terms broadcast(Planner& planner, const hlo::Instruction& op, const Terms& operands) {
  Term* const wider =
      planner.term(planner.view_of(operands[0])
                       .broadcast(planner.result_of(op).shape, op.list("broadcast_dimensions")));
  wider->is_flushed = operands[0]->is_flushed;
  return {wider};
}

Terms bitcast(Planner& planner, const hlo::Instruction& op, const Terms& operands) {
  const hlo::Type& type = planner.result_of(op);
  if (byte_size(type.dtype) == byte_size(operands[0]->type.dtype)) {
    Term* const same = planner.term({});
    *same = *operands[0];
    same->type.dtype = type.dtype;
    same->is_flushed = false;
    if (same->view) same->view->type.dtype = type.dtype;
    return {same};
  }
  const View bytes = planner.plain(operands[0]);
  View view = View::row_major(bytes.area, type);
  view.offset = bytes.offset;
  return {planner.term(view)};
}

Terms slice(Planner& planner, const hlo::Instruction& op, const Terms& operands) {
  View view = planner.view_of(operands[0]);
  for (int64_t dim = 0; dim < view.type.rank(); ++dim) {
    view = view.sliced(dim, op.list("start_indices")[dim], planner.result_of(op).shape[dim],
                       op.list("strides")[dim]);
  }
  return {planner.term(view)};
}

Terms dynamic_slice(Planner& planner, const hlo::Instruction& op, const Terms& operands) {
  return {planner.term(block_at(planner, planner.view_of(operands[0]),
                                std::span(operands).subspan(1), planner.result_of(op).shape))};
}

Terms dynamic_update_slice(Planner& planner, const hlo::Instruction& /*op*/,
                           const Terms& operands) {
  planner.view_of(operands[1]);  // First, since it may read what it is about to replace.
  const View whole = planner.copy_of(operands[0]);
  planner.store(operands[1],
                block_at(planner, whole, std::span(operands).subspan(2), operands[1]->type.shape));
  return {planner.term(whole)};
}

Terms concatenate(Planner& planner, const hlo::Instruction& op, const Terms& operands) {
  const View whole = planner.fresh(planner.result_of(op));
  const int64_t dim = op.integer("dimension");
  for (int64_t start = 0; Term* part : operands) {
    planner.store(part, whole.sliced(dim, start, part->type.shape[dim]));
    start += part->type.shape[dim];
  }
  return {planner.term(whole)};
}

View padded(Planner& planner, Term* x, Term* fill, const hlo::Shape& low,
            const hlo::Shape& interior, const hlo::Shape& shape) {
  View source = planner.view_of(x);
  const View whole = planner.fresh({x->type.dtype, shape});
  const auto fill_in = [&](const View& part) {
    planner.store(planner.term(planner.view_of(fill).broadcast(part.type.shape, {})), part);
  };
  const bool has_gaps = std::ranges::any_of(interior, [](int64_t gap) { return gap > 0; });
  if (has_gaps) fill_in(whole);
  View target = whole;
  for (int64_t dim = 0; dim < source.type.rank(); ++dim) {
    const int64_t step = interior[dim] + 1;
    // How many elements would come before that place.
    const auto before = [&](int64_t place) {
      return std::min((std::max<int64_t>(place - low[dim], 0) + step - 1) / step,
                      x->type.shape[dim]);
    };
    const int64_t first = before(0);
    const int64_t size = before(shape[dim]) - first;
    source = source.sliced(dim, first, size);
    const int64_t start = std::clamp<int64_t>(low[dim] + first * step, 0, shape[dim]);
    if (!has_gaps) {
      fill_in(target.sliced(dim, 0, start));
      fill_in(target.sliced(dim, start + size, shape[dim] - start - size));
    }
    target = target.sliced(dim, start, size, step);
  }
  planner.store(planner.term(source), target);
  return whole;
}

Terms pad(Planner& planner, const hlo::Instruction& op, const Terms& operands) {
  return {planner.term(padded(planner, operands[0], operands[1], op.list("edge_padding_low"),
                              op.list("interior_padding"), planner.result_of(op).shape))};
}

}  // namespace instep::interpreter::rules
