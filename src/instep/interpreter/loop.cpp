#include "instep/interpreter/loop.h"

#include <algorithm>
#include <cstring>
#include <memory>

#include "instep/interpreter/arena.h"

namespace instep::interpreter {
namespace {

// In elements. A few of the first fit the innermost cache.
constexpr int64_t kBlock = 1024;
constexpr int64_t kBlockForLibtorch = Routine::Sweep::kPart;

}  // namespace

// One thread's blocks.
class Loop::Worker {
 public:
  Worker(const Loop& loop, const Frame& frame)
      : loop_(loop),
        frame_(frame),
        // The excess keeps two spares out of the same cache sets.
        stride_((std::min(loop.block_, loop.count_) * loop.widest_ / Arena::kAlignment + 1) *
                Arena::kAlignment),
        values_(loop.ops_.size()) {
    thread_local std::vector<std::byte> memory;
    const size_t bytes = loop.spare_count_ * stride_;
    if (memory.size() < bytes + Arena::kAlignment) memory.resize(bytes + Arena::kAlignment);
    void* start = memory.data();
    size_t room = memory.size();
    spares_ = static_cast<std::byte*>(std::align(Arena::kAlignment, bytes, start, room));
  }

  // Returns where the elements are. That is `wanted`, if it is given and costs no copy.
  const std::byte* compute(int64_t start, int64_t count, std::byte* wanted) {
    for (size_t i = 0; i < loop_.ops_.size(); ++i) {
      const Op& op = loop_.ops_[i];
      std::byte* const spare = spares_ + op.spare * stride_;
      std::byte* const result = wanted && i + 1 == loop_.ops_.size() ? wanted : spare;
      if (op.primitive) {
        std::array<const void*, 3> operands{};
        for (size_t k = 0; k < op.operands.size(); ++k) operands[k] = values_[op.operands[k]];
        op.primitive(operands.data(), result, count);
        values_[i] = result;
        continue;
      }
      const Walk& walk = loop_.loads_[op.operands[0]];
      const std::byte* const area = frame_.areas[walk.area()];
      if (!walk.is_one_element() || result == wanted) {
        values_[i] = walk.load(area, start, count, result);
      } else if (!values_[i]) {
        values_[i] = walk.load(area, 0, std::min(loop_.block_, loop_.count_), spare);
      }
    }
    return values_.back();
  }

 private:
  const Loop& loop_;
  const Frame& frame_;
  int64_t stride_;
  std::byte* spares_;
  c10::SmallVector<const std::byte*, 24> values_;
};

Loop::Loop(const Term& term, const hlo::Dims& order)
    : count_(hlo::element_count(term.type.shape)), block_(kBlock) {
  std::vector<const Term*> added;
  add(term, order, added);
  share_spares();
}

int Loop::add(const Term& term, const hlo::Dims& order, std::vector<const Term*>& added) {
  const auto known = std::ranges::find(added, &term);
  if (known != added.end()) return static_cast<int>(known - added.begin());
  Op op;
  if (term.view) {
    op.operands.push_back(static_cast<int>(loads_.size()));
    loads_.emplace_back(*term.view, order);
  } else {
    op.primitive = term.primitive;
    for (const Term* operand : term.operands) op.operands.push_back(add(*operand, order, added));
    if (term.calls_libtorch) block_ = kBlockForLibtorch;
  }
  widest_ = std::max(widest_, byte_size(term.type.dtype));
  ops_.push_back(std::move(op));
  added.push_back(&term);
  return static_cast<int>(ops_.size()) - 1;
}

void Loop::share_spares() {
  std::vector<size_t> last_use(ops_.size());
  for (size_t i = 0; i < ops_.size(); ++i) {
    if (!ops_[i].primitive) continue;
    for (const int operand : ops_[i].operands) last_use[operand] = i;
  }
  std::vector<int> unused;
  for (size_t i = 0; i < ops_.size(); ++i) {
    Op& op = ops_[i];
    const bool takes_new = unused.empty() || is_fixed(op);
    op.spare = takes_new ? spare_count_++ : unused.back();
    if (!takes_new) unused.pop_back();
    if (!op.primitive) continue;
    for (const int operand : op.operands) {
      if (last_use[operand] != i || is_fixed(ops_[operand])) continue;
      unused.push_back(ops_[operand].spare);
      last_use[operand] = 0;
    }
  }
}

void Loop::store(const Frame& frame, const Walk& target) const {
  const auto work = [&](int64_t begin, int64_t end) {
    store(frame, target, begin * block_, std::min(end * block_, count_));
  };
  if (is_there(frame, target)) return;
  frame.threads.parallel_for(parts_of(count_), kElementsForAThread / block_, std::cref(work));
}

void Loop::store(const Frame& frame, const Walk& target, int64_t begin, int64_t end) const {
  if (is_there(frame, target)) return;
  std::byte* const area = frame.areas[target.area()];
  Worker worker(*this, frame);
  for (int64_t start = begin; start < end; start += block_) {
    const int64_t count = std::min(block_, end - start);
    std::byte* const wanted =
        target.is_dense() ? area + target.offset() + start * target.width() : nullptr;
    const std::byte* const elements = worker.compute(start, count, wanted);
    if (!wanted) {
      target.store(area, start, count, elements);
    } else if (elements != wanted) {
      std::memcpy(wanted, elements, count * target.width());
    }
  }
}

bool Loop::is_there(const Frame& frame, const Walk& target) const {
  const auto start_of = [&](const Walk& walk) { return frame.areas[walk.area()] + walk.offset(); };
  return ops_.size() == 1 && target.is_dense() && loads_[0].is_dense() &&
         start_of(loads_[0]) == start_of(target);
}

void Loop::fold(const Frame& frame, Fold fold, int64_t length, const View& results) const {
  const int64_t rows = count_ / length;
  const int64_t parts = parts_of(length);
  const int64_t rows_at_once = std::max<int64_t>(block_ / length, 1);
  const int64_t width = byte_size(results.type.dtype);
  const auto work = [&](int64_t begin, int64_t end) {
    Worker worker(*this, frame);
    for (int64_t unit = begin; unit < end; ++unit) {
      const int64_t row = unit / parts * rows_at_once;
      const int64_t column = unit % parts * block_;
      const int64_t height = std::min(rows_at_once, rows - row);
      const int64_t span = std::min(block_, length - column);
      fold(worker.compute(row * length + column, height * span, nullptr),
           frame.at(results) + (row * parts + unit % parts) * width, height, span);
    }
  };
  frame.threads.parallel_for((rows + rows_at_once - 1) / rows_at_once * parts,
                             kElementsForAThread / block_, std::cref(work));
}

}  // namespace instep::interpreter
