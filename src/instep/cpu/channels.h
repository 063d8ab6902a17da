#pragma once

// Sums over all dimensions but one, which are slow in XLA, and what norms make of them.

#include <functional>
#include <vector>

#include "instep/cpu/kernel.h"

namespace instep::cpu {

// Of a, and of a * b.
template <class T>
struct Sums {
  T plain{};
  T products{};
};

// Some channels of dense arrays of [outer, channels, inner] elements. Short stretches are summed in
// float32 and those in float64, in an order that does not depend on the threads. A vector has a
// number for each of the channels.
class Channels {
 public:
  // If the channels are last, so many rows are a stretch.
  static constexpr int64_t kRowsInAStretch = 64;

  // An array, less a vector. A null one is zeros.
  struct Centered {
    Elements data;
    const float* centers = nullptr;
  };

  // a * a_factors + b * b_factors + addends. Null factors are zeros.
  struct Blend {
    Centered a;
    const float* a_factors;
    Elements b;
    const float* b_factors;
    const float* addends;
  };

  Channels(ParallelFor parallel_for, int64_t outer, int64_t channels, int64_t inner);
  // `like` is dense, with its channels in dimension 1.
  Channels(const Invocation& call, const at::Tensor& like);

  int64_t first() const { return first_; }
  int64_t count() const { return count_; }
  double samples() const { return static_cast<double>(outer_ * inner_); }

  // Where each channel lies in runs, a few go through all their passes while they are in the cache.
  // A part has a multiple of `unit` channels.
  void for_each_part(int64_t unit, const std::function<void(const Channels&)>& action) const;

  std::vector<Sums<double>> sums(Centered a, Centered b) const;
  void blend(Blend x, Elements out) const;

 private:
  std::vector<Sums<double>> sums_of_runs(Centered a, Centered b) const;
  std::vector<Sums<double>> sums_of_rows(Centered a, Centered b) const;
  int64_t start_of(int64_t sample, int64_t channel) const {
    return (sample * all_ + first_ + channel) * inner_;
  }

  ParallelFor parallel_for_;
  int64_t outer_;
  int64_t all_;
  int64_t inner_;
  int64_t first_ = 0;
  int64_t count_;
};

}  // namespace instep::cpu
