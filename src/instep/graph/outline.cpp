#include "instep/graph/outline.h"

#include <algorithm>
#include <span>
#include <unordered_map>
#include <utility>

namespace instep::graph {
namespace {

// In calls. Launching a shorter piece would cost more than a percent of recording it.
constexpr size_t kShortestPiece = 96;
constexpr size_t kFewestPieces = 3;
// How often a block may hold the op that it starts with.
constexpr int kMostCandidates = 64;

// Pieces of equal calls, one after another.
struct Repeat {
  size_t length = 0;
  size_t count = 0;

  size_t saved() const { return count == 0 ? 0 : length * (count - 1); }
};

// Groups short periods into pieces, so that a piece and what is left over are least.
Repeat grouped(size_t period, size_t periods) {
  const size_t least = (kShortestPiece + period - 1) / period;
  Repeat best;
  for (size_t group = least; group < 2 * least && periods / group >= kFewestPieces; ++group) {
    const Repeat each{.length = group * period, .count = periods / group};
    if (each.saved() > best.saved()) best = each;
  }
  return best;
}

class RepeatFinder {
 public:
  explicit RepeatFinder(std::span<const FragmentPtr> calls) : calls_(calls), next_(calls.size()) {
    std::unordered_map<int64_t, size_t> later;
    for (size_t i = calls.size(); i-- > 0;) {
      next_[i] = std::exchange(later.try_emplace(calls[i]->id, calls.size()).first->second, i);
    }
  }

  // The best that lies in [start, end), and begins at its start.
  Repeat at(size_t start, size_t end) const {
    Repeat best;
    size_t again = next_[start];
    for (int tried = 0; tried < kMostCandidates; ++tried, again = next_[again]) {
      const size_t period = again - start;
      if (again >= end || start + kFewestPieces * period > end) break;
      size_t reach = again;
      while (reach < end && calls_[reach] == calls_[reach - period]) ++reach;
      const Repeat each = grouped(period, (reach - start) / period);
      if (each.saved() > best.saved()) best = each;
    }
    return best;
  }

 private:
  std::span<const FragmentPtr> calls_;
  // For each call, the next of the same fragment.
  std::vector<size_t> next_;
};

}  // namespace

Outline::Outline(const Program& program) : is_repeat(program.calls.size()) {
  const size_t size = program.calls.size();
  if (size < 2 * kShortestPiece) return;
  const size_t update = program.update_start();
  const RepeatFinder finder(program.calls);
  for (size_t call = 0; call < size;) {
    if (call == update) cuts.push_back(call);
    const Repeat repeat = finder.at(call, call < update ? update : size);
    if (repeat.count == 0) {
      ++call;
      continue;
    }
    std::fill_n(is_repeat.begin() + static_cast<int64_t>(call + repeat.length), repeat.saved(),
                true);
    cuts.push_back(call);
    for (size_t i = 0; i < repeat.count; ++i) cuts.push_back(call += repeat.length);
  }
  cuts.erase(std::ranges::unique(cuts).begin(), cuts.end());
  std::erase_if(cuts, [&](size_t cut) { return cut == 0 || cut == size; });
}

}  // namespace instep::graph
