// Sums are taken as trees, so their error grows with the logarithm of their length.

#include <algorithm>

#include "instep/interpreter/rules.h"

namespace instep::interpreter::rules {
namespace {

// Several arrays of one shape, which a region combines with others.
class Reducer {
 public:
  Reducer(Planner& planner, const hlo::Block& region) : planner_(planner), region_(region) {}

  Terms reduce(Terms arrays, const Terms& initial, const hlo::Dims& dims) {
    const hlo::Shape sizes = arrays[0]->type.shape;
    const hlo::Dims kept = hlo::other_dims(std::ssize(sizes), dims);
    const hlo::Shape shape = hlo::pick(sizes, kept);
    const int64_t length = hlo::element_count(hlo::pick(sizes, dims));
    if (length == 0) return each(initial, [&](const View& x) { return x.broadcast(shape, {}); });
    order_ = Planner::order_of(arrays[0]);
    hlo::Dims reduced = order_;
    std::erase_if(reduced, [&](int64_t dim) { return std::ranges::count(dims, dim) == 0; });
    constexpr int64_t kShortestRow = 16;
    const Fold fold = fold_for(lone_op_of(region_), arrays[0]->type.dtype);
    if (fold && length >= kShortestRow && reduced.back() == order_.back()) {
      hlo::Dims order = kept;
      order.insert(order.end(), reduced.begin(), reduced.end());
      return combine(initial, {fold_rows(arrays[0], fold, order, shape, length)});
    }
    for (const int64_t dim : reduced) arrays = along(arrays, dim);
    return combine(initial, each(arrays, [&](View x) {
                     x.type.shape = shape;
                     x.strides = hlo::pick(x.strides, kept);
                     return x;
                   }));
  }

  // Scans the sums of pairs, which gives every second result, and finds the others from those.
  Term* scan(Term* x, int64_t dim) {
    const int64_t size = x->type.shape[dim];
    if (size == 1) return x;
    const int64_t pairs = size / 2;
    const int64_t evens = (size - 1) / 2;
    const Terms odd{
        scan(combine(part({x}, dim, 0, pairs, 2), part({x}, dim, 1, pairs, 2))[0], dim)};
    const View result = planner_.fresh(x->type);
    planner_.store(part({x}, dim, 0, 1)[0], result.sliced(dim, 0, 1));
    planner_.store(combine(part(odd, dim, 0, evens), part({x}, dim, 2, evens, 2))[0],
                   result.sliced(dim, 2, evens, 2));
    planner_.store(odd[0], result.sliced(dim, 1, pairs, 2));
    return planner_.term(result);
  }

 private:
  template <class Change>
  Terms each(Terms arrays, Change change) {
    for (Term*& x : arrays) {
      x = planner_.term(change(planner_.view_of(x, x->type.rank() > 0 ? order_ : hlo::Dims{})));
    }
    return arrays;
  }

  Terms part(const Terms& arrays, int64_t dim, int64_t start, int64_t size, int64_t step = 1) {
    return each(arrays, [&](const View& x) { return x.sliced(dim, start, size, step); });
  }

  Terms combine(Terms a, const Terms& b) {
    a.insert(a.end(), b.begin(), b.end());
    return planner_.evaluate(region_, a);
  }

  // Combines `count` neighbouring slices of that size.
  Terms tree(const Terms& arrays, int64_t dim, int64_t start, int64_t size, int64_t count) {
    if (count == 1) return part(arrays, dim, start, size);
    const int64_t half = count / 2;
    const Terms first = tree(arrays, dim, start, size, half);
    return combine(first, tree(arrays, dim, start + half * size, size, count - half));
  }

  // Leaves one element along `dim`. Each pass leaves an eighth.
  Terms along(const Terms& arrays, int64_t dim) {
    constexpr int64_t kSlices = 8;
    const int64_t size = arrays[0]->type.shape[dim];
    if (size == 1) return arrays;
    if (size < 2 * kSlices) return tree(arrays, dim, 0, 1, size);
    const int64_t rest = size % kSlices;
    Terms most = along(tree(arrays, dim, 0, size / kSlices, kSlices), dim);
    return rest == 0 ? most : combine(most, tree(arrays, dim, size - rest, 1, rest));
  }

  Term* fold_rows(Term* x, Fold fold, const hlo::Dims& order, hlo::Shape shape, int64_t length) {
    Loop loop(*x, order);
    const int64_t parts = loop.parts_of(length);
    hlo::Type type{x->type.dtype, shape};
    if (parts > 1) type.shape.push_back(parts);
    const View results = planner_.fresh(type);
    const std::vector<int> areas = Planner::areas_of(loop, results.area);
    planner_.add(areas, [=, loop = std::move(loop)](const Frame& frame) {
      loop.fold(frame, fold, length, results);
    });
    Term* const folded = planner_.term(results);
    if (parts == 1) return folded;
    return fold_rows(folded, fold, hlo::dim_range(0, type.rank()), std::move(shape), parts);
  }

  Planner& planner_;
  const hlo::Block& region_;
  // In which the arrays lie in memory. Empty for row-major.
  hlo::Dims order_;
};

// The dimension along which hlo::scan made these windows, if it did.
std::optional<int64_t> scanned_dim(const hlo::Instruction& op, const hlo::Shape& shape) {
  const hlo::Shape& sizes = op.list("window_dimensions");
  if (sizes.empty()) return std::nullopt;
  const int64_t dim = std::ranges::max_element(sizes) - sizes.begin();
  const hlo::Shape ones(shape.size(), 1);
  hlo::Shape padding(2 * shape.size());
  padding[2 * dim] = shape[dim] - 1;
  const bool is_scan = op.results.size() == 1 && hlo::element_count(sizes) == shape[dim] &&
                       sizes[dim] == shape[dim] && op.list("padding") == padding &&
                       op.list("window_strides") == ones && op.list("window_dilations") == ones;
  return is_scan ? std::optional(dim) : std::nullopt;
}

// With the places of the windows as its first dimensions, and those within one as the rest.
View windows_of(Planner& planner, const hlo::Instruction& op, Term* x, Term* initial) {
  const hlo::Shape& padding = op.list("padding");
  const int64_t rank = x->type.rank();
  hlo::Shape low;
  hlo::Shape shape = x->type.shape;
  for (int64_t dim = 0; dim < rank; ++dim) {
    shape[dim] += low.emplace_back(padding[2 * dim]) + padding[2 * dim + 1];
  }
  View view = padding == hlo::Shape(2 * rank)
                  ? planner.view_of(x)
                  : padded(planner, x, initial, low, hlo::Shape(rank), shape);
  view.type.shape = planner.result_of(op).shape;
  for (int64_t dim = 0; dim < rank; ++dim) {
    view.type.shape.push_back(op.list("window_dimensions")[dim]);
    view.strides.push_back(view.strides[dim] * op.list("window_dilations")[dim]);
    view.strides[dim] *= op.list("window_strides")[dim];
  }
  return view;
}

}  // namespace

Terms reduce(Planner& planner, const hlo::Instruction& op, const Terms& operands) {
  const auto middle = operands.begin() + std::ssize(op.results);
  return Reducer(planner, op.regions[0])
      .reduce({operands.begin(), middle}, {middle, operands.end()}, op.list("dimensions"));
}

Terms reduce_window(Planner& planner, const hlo::Instruction& op, const Terms& operands) {
  Reducer reducer(planner, op.regions[0]);
  if (const auto dim = scanned_dim(op, operands[0]->type.shape))
    return {reducer.scan(operands[0], *dim)};
  const Terms initial(operands.begin() + std::ssize(op.results), operands.end());
  Terms windows;
  for (size_t i = 0; i < initial.size(); ++i) {
    windows.push_back(planner.term(windows_of(planner, op, operands[i], initial[i])));
  }
  const int64_t rank = operands[0]->type.rank();
  return reducer.reduce(windows, initial, hlo::dim_range(rank, 2 * rank));
}

}  // namespace instep::interpreter::rules
