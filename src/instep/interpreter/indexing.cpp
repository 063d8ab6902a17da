#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "instep/interpreter/elementwise.h"
#include "instep/interpreter/rules.h"

namespace instep::interpreter::rules {
namespace {

// The windows of an array that rows of indices pick, as in hlo::gather.
struct Picks {
  Picks(View array, View given)
      : x(std::move(array)),
        indices(std::move(given)),
        depth(indices.type.shape.back()),
        count(hlo::element_count(std::span(indices.type.shape).first(indices.type.rank() - 1))),
        size(hlo::element_count(std::span(x.type.shape).subspan(depth))),
        window(x, hlo::dim_range(depth, x.type.rank())) {}

  // The offset of a window, clamped into the array, and whether it was inside.
  std::pair<int64_t, bool> find(const Frame& frame, int64_t pick) const {
    const auto* row = reinterpret_cast<const int64_t*>(frame.at(indices)) + pick * depth;
    int64_t offset = 0;
    bool is_inside = true;
    for (int64_t dim = 0; dim < depth; ++dim) {
      const int64_t index = std::clamp<int64_t>(row[dim], 0, x.type.shape[dim] - 1);
      is_inside &= index == row[dim];
      offset += index * x.strides[dim];
    }
    return {offset, is_inside};
  }

  View x;
  View indices;
  int64_t depth;
  int64_t count;
  // Of one window, in elements.
  int64_t size;
  Walk window;
};

void copy_elements(std::byte* to, const std::byte* from, int64_t count, int64_t width) {
  if (count > 1) {
    std::memcpy(to, from, count * width);
  } else {
    with_word(width, [&](auto word) { std::memcpy(to, from, sizeof(word)); });
  }
}

// Leaves in `order` where each place of the sorted row takes its element from.
template <class T>
void find_order(const std::byte* row, bool descending, std::vector<int64_t>& order) {
  const auto* keys = reinterpret_cast<const T*>(row);
  std::vector<std::pair<T, int64_t>> pairs(order.size());
  for (int64_t i = 0; i < std::ssize(pairs); ++i) pairs[i] = {keys[i], i};
  const auto key = &std::pair<T, int64_t>::first;
  const auto ascends = [](T a, T b) { return a < b || (std::isnan(b) && !std::isnan(a)); };
  if (descending) {
    std::ranges::stable_sort(pairs, [&](T a, T b) { return ascends(b, a); }, key);
  } else {
    std::ranges::stable_sort(pairs, ascends, key);
  }
  std::ranges::transform(pairs, order.begin(), &std::pair<T, int64_t>::second);
}

}  // namespace

Terms gather(Planner& planner, const hlo::Instruction& op, const Terms& operands) {
  const Picks picks(planner.view_of(operands[0]),
                    planner.plain(planner.convert(operands[1], hlo::DType::kI64)));
  const View result = planner.fresh(planner.result_of(op));
  planner.add({picks.x.area, picks.indices.area, result.area}, [=](const Frame& frame) {
    const int64_t width = picks.window.width();
    const auto work = [&](int64_t begin, int64_t end) {
      for (int64_t pick = begin; pick < end; ++pick) {
        std::byte* const to = frame.at(result) + pick * picks.size * width;
        const std::byte* const from = picks.window.load(
            frame.areas[picks.x.area] + picks.find(frame, pick).first, 0, picks.size, to);
        if (from != to) copy_elements(to, from, picks.size, width);
      }
    };
    frame.threads.parallel_for(picks.count, kElementsForAThread / picks.size, std::cref(work));
  });
  return {planner.term(result)};
}

// One update after another, as XLA does on the CPU.
Terms scatter(Planner& planner, const hlo::Instruction& op, const Terms& operands) {
  const View indices = planner.plain(planner.convert(operands[1], hlo::DType::kI64));
  const View updates = planner.plain(operands[2]);
  const View& old = planner.view_of(operands[0]);
  const bool is_broadcast = std::ranges::count(old.strides, 0) > 0;
  const Picks picks(planner.copy_of(operands[0], is_broadcast ? hlo::Dims{} : old.order()),
                    indices);
  const Primitive combine = exact_primitive(lone_op_of(op.regions[0]), updates.type.dtype);
  const View spare = planner.fresh({updates.type.dtype, {picks.size}});
  planner.add({picks.x.area, indices.area, updates.area, spare.area}, [=](const Frame& frame) {
    const Walk& window = picks.window;
    for (int64_t pick = 0; pick < picks.count; ++pick) {
      const auto [offset, is_inside] = picks.find(frame, pick);
      if (!is_inside) continue;
      std::byte* const place = frame.areas[picks.x.area] + offset;
      std::byte* const result = window.is_dense() ? place : frame.at(spare);
      const std::byte* update = frame.at(updates) + pick * picks.size * window.width();
      if (combine) {
        const std::array<const void*, 2> pair{window.load(place, 0, picks.size, result), update};
        combine(pair.data(), result, picks.size);
        update = result;
      }
      if (!window.is_dense()) {
        window.store(place, 0, picks.size, update);
      } else if (!combine) {
        copy_elements(place, update, picks.size, window.width());
      }
    }
  });
  return {planner.term(picks.x)};
}

Terms sort(Planner& planner, const hlo::Instruction& op, const Terms& operands) {
  const int64_t dim = op.integer("dimension");
  hlo::Dims order = hlo::other_dims(operands[0]->type.rank(), {dim});
  order.push_back(dim);
  const auto as_rows = [&](Term* x) {
    return planner.plain(planner.term(planner.view_of(x).transposed(order)));
  };
  const hlo::DType dtype = operands[0]->type.dtype;
  const hlo::DType wide = is_float(dtype)             ? hlo::DType::kF64
                          : dtype == hlo::DType::kU64 ? dtype
                                                      : hlo::DType::kI64;
  const auto find = is_float(dtype)             ? find_order<double>
                    : dtype == hlo::DType::kU64 ? find_order<uint64_t>
                                                : find_order<int64_t>;
  const View keys = as_rows(planner.convert(operands[0], wide));
  std::vector<int> areas{keys.area};
  std::vector<std::pair<View, View>> moves;
  Terms results;
  for (Term* x : operands) {
    const auto& [from, to] = moves.emplace_back(as_rows(x), planner.fresh(x->type, order));
    areas.insert(areas.end(), {from.area, to.area});
    results.push_back(planner.term(to));
  }
  const int64_t length = keys.type.shape.back();
  const bool descending = op.integer("descending") != 0;
  planner.add(areas, [=](const Frame& frame) {
    const auto work = [&](int64_t begin, int64_t end) {
      std::vector<int64_t> sources(length);
      for (int64_t first = begin * length; first < end * length; first += length) {
        find(frame.at(keys) + first * byte_size(wide), descending, sources);
        for (const auto& [from, to] : moves) {
          const int64_t width = byte_size(to.type.dtype);
          for (int64_t i = 0; i < length; ++i) {
            copy_elements(frame.at(to) + (first + i) * width,
                          frame.at(from) + (first + sources[i]) * width, 1, width);
          }
        }
      }
    };
    constexpr int64_t kKeysForAThread = kElementsForAThread / 16;
    frame.threads.parallel_for(keys.count() / length, kKeysForAThread / length, std::cref(work));
  });
  return results;
}

}  // namespace instep::interpreter::rules
