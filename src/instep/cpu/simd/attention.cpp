// After Dao's "FlashAttention-2": the softmax is kept up to date as chunks of keys go by, and the
// backward pass finds the weights again from one number for each query.

#include "instep/cpu/simd/attention.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "instep/cpu/simd/scores.h"

namespace instep::cpu::tuned::INSTEP_INSTRUCTION_SET {
namespace {

using ForEachQuery = std::array<float, Block::kMostQueries>;

// Turns scores into exp(score - shift), less those that are dropped. Returns the sum of all.
template <bool kDrops>
INSTEP_SIMD float weigh(float* scores, int64_t count, float shift, const Dropout::Row draws) {
  Floats sums = splat(0);
#pragma GCC unroll 2
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats weights = exp(load(scores + i) - shift);
    sums += weights;
    store(scores + i, kDrops ? draws.kept(weights, i) : weights);
  }
  return sum_of(sums);
}

// What turns one query's scores, and the gradients of its weights, into the reverse.
struct Derivative {
  template <bool kDrops>
  INSTEP_SIMD void apply(float* scores, float* grads, int64_t count) const {
    const Derivative own = *this;
#pragma GCC unroll 2
    for (int64_t i = 0; i < count; i += kLanes) {
      const Floats weights = exp(load(scores + i) - own.shift) * own.share;
      if constexpr (kDrops) {
        const Floats factors = own.draws.kept(splat(own.factor), i);
        store(scores + i, weights * factors);
        store(grads + i, weights * (load(grads + i) * factors - own.expected));
      } else {
        store(scores + i, weights);
        store(grads + i, weights * (load(grads + i) - own.expected));
      }
    }
  }

  float shift;
  float share;
  // The mean of the weights' gradients under those weights.
  float expected;
  float factor;
  Dropout::Row draws;
};

class Forward {
 public:
  explicit Forward(const Attention& attention)
      : attention_(attention),
        keys_(attention.key.transposed()),
        values_(attention.value),
        block_(attention, keys_),
        dropout_(attention),
        scores_(kTileHeight, kKeysInAChunk),
        outputs_(Block::kMostQueries, attention.value.width()) {}

  INSTEP_SIMD void run(const Head& head) {
    dropout_.start(head);
    for (int64_t first = 0; first < head.query.height(); first += Block::kMostQueries) {
      block_.start(head, first);
      outputs_.clear();
      peaks_.fill(-kInfinity);
      totals_.fill(0);
      for (int64_t chunk = 0; chunk < attention_.key.height(); chunk += kKeysInAChunk) {
        for (int64_t top = 0; top < block_.height();) {
          const Window window = block_.window(top, chunk);
          if (!window.is_empty()) take_in(window);
          top += window.height;
        }
      }
      for (int64_t i = 0; i < block_.height(); ++i) {
        const bool sees_none = totals_[i] == 0;
        head.log_sum_exp[first + i] = sees_none ? 0 : peaks_[i] + std::log(totals_[i]);
        if (!sees_none)
          rescale(outputs_.row(i), dropout_.factor() / totals_[i], head.output.width());
      }
      copy(outputs_.top(block_.height()), block_.rows_of(head.output));
    }
  }

 private:
  INSTEP_SIMD void take_in(const Window& window) {
    const int64_t count = round_up(window.width(), kLanes);
    block_.score(window, strided(scores_));
    const Floats before = load(&peaks_[window.top], window.height);
    Floats peaks = before;
    for (int64_t i = 0; i < window.height; ++i) peaks[i] = peak_of(scores_.row(i), count);
    peaks = larger(peaks, before);
    store(&peaks_[window.top], peaks, window.height);
    const Floats shifts = peaks == -kInfinity ? splat(0) : peaks;
    const Floats decays = exp(before - shifts);
    for (int64_t i = 0; i < window.height; ++i) {
      const int64_t row = window.top + i;
      if (totals_[row] != 0 && decays[i] != 1)
        rescale(outputs_.row(row), decays[i], attention_.value.width());
      const float sum = dropout_ ? weigh<true>(scores_.row(i), count, shifts[i],
                                               dropout_.row(block_.first() + row, window.begin))
                                 : weigh<false>(scores_.row(i), count, shifts[i], {});
      totals_[row] = totals_[row] * decays[i] + sum;
    }
    multiply(strided(outputs_).from(window.top), strided(scores_), values_.from(window.begin),
             {window.height, round_up(attention_.value.width(), kLanes), window.width()},
             /*accumulates=*/true);
  }

  const Attention& attention_;
  Packed keys_;
  Packed values_;
  Block block_;
  Dropout dropout_;
  ScratchMatrix scores_;
  ScratchMatrix outputs_;
  ForEachQuery peaks_;
  ForEachQuery totals_;
};

class Backward {
 public:
  explicit Backward(const Attention& attention)
      : attention_(attention),
        turned_keys_(attention.key.transposed()),
        turned_values_(attention.value.transposed()),
        keys_(attention.key),
        block_(attention, turned_keys_),
        dropout_(attention),
        key_grads_(attention.key.height(), attention.key.width(), lanes_for(attention.key)),
        value_grads_(attention.key.height(), attention.value.width(), lanes_for(attention.value)),
        weights_(Block::kMostQueries, kKeysInAChunk),
        score_grads_(Block::kMostQueries, kKeysInAChunk),
        output_grads_(Block::kMostQueries, attention.value.width()),
        query_grads_(Block::kMostQueries, attention.key.width()) {}

  INSTEP_SIMD void run() {
    key_grads_.clear();
    value_grads_.clear();
    for (const Head& head : attention_.heads) {
      dropout_.start(head);
      for (int64_t first = 0; first < head.query.height(); first += Block::kMostQueries) {
        block_.start(head, first);
        differentiate_block(head);
      }
    }
    rescale(key_grads_.row(0), attention_.scale, attention_.key.height() * key_grads_.stride());
    copy(key_grads_.whole(), attention_.key_grad);
    copy(value_grads_.whole(), attention_.value_grad);
  }

 private:
  static int64_t lanes_for(const Matrix& matrix) { return round_up(matrix.width(), kLanes); }

  INSTEP_SIMD void differentiate_block(const Head& head) {
    const int64_t height = block_.height();
    const int64_t keys = attention_.key.height();
    copy(block_.rows_of(head.output_grad), output_grads_.top(height));
    {
      const ScratchMatrix outputs(height, head.output.width());
      copy(block_.rows_of(head.output), outputs.whole());
      for (int64_t i = 0; i < height; ++i)
        expected_[i] = dot(outputs.row(i), output_grads_.row(i), head.output.width());
    }
    log_sum_exp_ = head.log_sum_exp + block_.first();
    find_shares();
    query_grads_.clear();
    if (head.mask_grad) std::fill_n(head.mask_grad + block_.first() * keys, height * keys, 0.F);
    const Packed queries(block_.rows_of(head.query));
    const Packed output_grads(block_.rows_of(head.output_grad));
    for (int64_t chunk = 0; chunk < keys; chunk += kKeysInAChunk) {
      Window all{.top = 0, .height = height};
      windows_.clear();
      for (int64_t top = 0; top < height; top += windows_.back().height) {
        const Window& window = windows_.emplace_back(block_.window(top, chunk));
        all.begin = std::min(all.begin, window.begin);
        all.end = std::max(all.end, window.end);
      }
      if (all.is_empty()) continue;
      for (const Window& window : windows_) differentiate(head, window, all);
      add_for_keys(all, score_grads_, queries, key_grads_);
      add_for_keys(all, weights_, output_grads, value_grads_);
    }
    for (int64_t i = 0; i < height; ++i)
      rescale(query_grads_.row(i), attention_.scale, head.query.width());
    copy(query_grads_.top(height), block_.rows_of(head.query_grad));
  }

  // What makes each query's weights sum to one.
  INSTEP_SIMD void find_shares() {
    constexpr float kLeastHuge = 1024;
    shares_.fill(1);
    if (!attention_.renormalizes ||
        std::none_of(log_sum_exp_, log_sum_exp_ + block_.height(),
                     [](float x) { return std::abs(x) >= kLeastHuge; })) {
      return;
    }
    ForEachQuery totals{};
    for (int64_t chunk = 0; chunk < attention_.key.height(); chunk += kKeysInAChunk) {
      for (int64_t top = 0; top < block_.height(); top += strip_height(block_.height() - top)) {
        const Window window = block_.window(top, chunk);
        if (window.is_empty()) continue;
        block_.score(window, strided(weights_));
        for (int64_t i = 0; i < window.height; ++i) {
          totals[top + i] += weigh<false>(weights_.row(i), round_up(window.width(), kLanes),
                                          log_sum_exp_[top + i], {});
        }
      }
    }
    for (int64_t i = 0; i < block_.height(); ++i) shares_[i] = totals[i] == 0 ? 1 : 1 / totals[i];
  }

  // Sets the window's rows of the weights and of the scores' gradients, for all the block's keys.
  INSTEP_SIMD void differentiate(const Head& head, const Window& window, const Window& all) {
    const int64_t skipped = window.is_empty() ? 0 : window.begin - all.begin;
    const int64_t count = window.is_empty() ? 0 : round_up(window.width(), kLanes);
    for (int64_t row = window.top; row < window.top + window.height; ++row) {
      for (float* const each : {weights_.row(row), score_grads_.row(row)}) {
        for (int64_t i = 0; i < skipped; i += kLanes) store(each + i, splat(0));
        for (int64_t i = skipped + count; i < all.width(); i += kLanes) store(each + i, splat(0));
      }
    }
    if (window.is_empty()) return;
    const Strided weights = strided(weights_).from(window.top, skipped);
    const Strided grads = strided(score_grads_).from(window.top, skipped);
    block_.score(window, weights);
    multiply(grads, strided(output_grads_).from(window.top), turned_values_.from(0, window.begin),
             {window.height, count, attention_.value.width()});
    for (int64_t i = 0; i < window.height; ++i) {
      const int64_t row = window.top + i;
      const int64_t query = block_.first() + row;
      const Derivative derivative{log_sum_exp_[row], shares_[row], expected_[row],
                                  dropout_.factor(),
                                  dropout_ ? dropout_.row(query, window.begin) : Dropout::Row{}};
      dropout_ ? derivative.apply<true>(weights.from(i).data, grads.from(i).data, count)
               : derivative.apply<false>(weights.from(i).data, grads.from(i).data, count);
      if (!head.mask_grad) continue;
      std::copy_n(grads.from(i).data, window.width(),
                  head.mask_grad + query * attention_.key.height() + window.begin);
    }
    multiply(strided(query_grads_).from(window.top), grads, keys_.from(window.begin),
             {window.height, lanes_for(attention_.key), window.width()}, /*accumulates=*/true);
  }

  // sums += terms^T @ for_queries. A few keys at a time take only the queries that may see them.
  void add_for_keys(const Window& all, const ScratchMatrix& terms, const Packed& for_queries,
                    const ScratchMatrix& sums) const {
    constexpr int64_t kKeys = 4 * kTileHeight;
    for (int64_t key = all.begin; key < all.end; key += kKeys) {
      const auto sees = [&](const Window& each) {
        return each.begin < key + kKeys && each.end > key;
      };
      const auto first = std::ranges::find_if(windows_, sees);
      if (first == windows_.end()) continue;
      const Window& last = *std::ranges::find_if(windows_ | std::views::reverse, sees);
      const int64_t top = first->top / 2 * 2;  // It must start a pair.
      multiply(strided(sums).from(key), strided(terms).from(top, key - all.begin).transposed(),
               for_queries.from(top),
               {std::min(kKeys, all.end - key), sums.stride(), last.top + last.height - top},
               /*accumulates=*/true);
    }
  }

  const Attention& attention_;
  Packed turned_keys_;
  Packed turned_values_;
  Packed keys_;
  Block block_;
  Dropout dropout_;
  ScratchMatrix key_grads_;
  ScratchMatrix value_grads_;
  // These are of one block.
  ScratchMatrix weights_;
  ScratchMatrix score_grads_;
  ScratchMatrix output_grads_;
  ScratchMatrix query_grads_;
  const float* log_sum_exp_ = nullptr;
  ForEachQuery shares_;
  ForEachQuery expected_;
  std::vector<Window> windows_;
};

}  // namespace

void attend(const Attention& attention) {
  Forward forward(attention);
  for (const Head& head : attention.heads) forward.run(head);
}

void attend_backward(const Attention& attention) { Backward(attention).run(); }

}  // namespace instep::cpu::tuned::INSTEP_INSTRUCTION_SET
