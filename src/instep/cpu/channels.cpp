#include "instep/cpu/channels.h"

#include <algorithm>
#include <array>

#include "instep/base/vectorized.h"
#include "instep/cpu/staging.h"

namespace instep::cpu {
namespace {

// Floats, and what to subtract from each of their channels.
struct Terms {
  Terms from(int64_t element) const { return {data + element, centers}; }

  const float* data;
  const float* centers;
};

struct BlendOfFloats {
  Terms a;
  const float* a_factors;
  const float* b;
  const float* b_factors;
  const float* addends;
};

INSTEP_VECTORIZED Sums<float> sum_run(Terms a, Terms b, int64_t count) {
  // A `reduction` clause would add up its lanes one after another.
  constexpr int64_t kLanes = 16;
  std::array<float, kLanes> plain{};
  std::array<float, kLanes> products{};
  const float a_center = *a.centers;
  const float b_center = *b.centers;
  int64_t first = 0;
  for (; first + kLanes <= count; first += kLanes) {
#pragma omp simd
    for (int64_t i = 0; i < kLanes; ++i) {
      plain[i] += a.data[first + i] - a_center;
      products[i] += (a.data[first + i] - a_center) * (b.data[first + i] - b_center);
    }
  }
#pragma GCC unroll 4
  for (int64_t half = kLanes / 2; half > 0; half /= 2) {
#pragma omp simd
    for (int64_t i = 0; i < half; ++i) {
      plain[i] += plain[half + i];
      products[i] += products[half + i];
    }
  }
  Sums<float> sums{plain[0], products[0]};
  for (int64_t i = first; i < count; ++i) {
    sums.plain += a.data[i] - a_center;
    sums.products += (a.data[i] - a_center) * (b.data[i] - b_center);
  }
  return sums;
}

// A few rows at once, which spares loads and stores of the sums.
template <int64_t kRows>
[[gnu::always_inline]] inline void add_few_rows(Terms a, Terms b, int64_t width,
                                                Sums<float*> sums) {
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) {
    float plain = sums.plain[i];
    float products = sums.products[i];
#pragma GCC unroll 8
    for (int64_t row = 0; row < kRows; ++row) {
      const float term = a.data[row * width + i] - a.centers[i];
      plain += term;
      products += term * (b.data[row * width + i] - b.centers[i]);
    }
    sums.plain[i] = plain;
    sums.products[i] = products;
  }
}

INSTEP_VECTORIZED void add_rows(Terms a, Terms b, int64_t rows, int64_t width, Sums<float*> sums) {
  constexpr int64_t kFew = 4;
  int64_t row = 0;
  for (; row + kFew <= rows; row += kFew) {
    add_few_rows<kFew>(a.from(row * width), b.from(row * width), width, sums);
  }
  for (; row < rows; ++row) add_few_rows<1>(a.from(row * width), b.from(row * width), width, sums);
}

INSTEP_VECTORIZED void blend_run(BlendOfFloats x, int64_t channel, int64_t count, float* out) {
  const float center = x.a.centers[channel];
  const float a_factor = x.a_factors[channel];
  const float b_factor = x.b_factors[channel];
  const float addend = x.addends[channel];
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    out[i] = (x.a.data[i] - center) * a_factor + (x.b[i] * b_factor + addend);
  }
}

INSTEP_VECTORIZED void blend_rows(BlendOfFloats x, int64_t width, int64_t count, float* out) {
  for (int64_t row = 0; row < count; row += width) {
#pragma omp simd
    for (int64_t i = 0; i < width; ++i) {
      out[row + i] = (x.a.data[row + i] - x.a.centers[i]) * x.a_factors[i] +
                     (x.b[row + i] * x.b_factors[i] + x.addends[i]);
    }
  }
}

// Two arrays as floats, which may be one.
class StagedPair {
 public:
  StagedPair(Elements a, Elements b, int64_t most)
      : are_one_(a.as<void>() == b.as<void>()), a_(a, most), b_(b, most) {}

  std::pair<const float*, const float*> read(int64_t first, int64_t count) const {
    const float* const a = a_.read(first, count);
    return {a, are_one_ ? a : b_.read(first, count)};
  }

 private:
  bool are_one_;
  Stage a_;
  Stage b_;
};

void sum_channels(const Kernel& kernel) {
  const at::Tensor x = kernel.inputs[0].contiguous();
  Channels(kernel.call, x).for_each_part(1, [&](const Channels& part) {
    std::ranges::transform(part.sums({elements_of(x)}, {elements_of(x)}),
                           floats(kernel.outputs[0]) + part.first(),
                           [](const Sums<double>& sums) { return static_cast<float>(sums.plain); });
  });
}

INSTEP_CPU_HANDLER("sum_channels", sum_channels);

}  // namespace

Channels::Channels(ParallelFor parallel_for, int64_t outer, int64_t channels, int64_t inner)
    : parallel_for_(std::move(parallel_for)),
      outer_(outer),
      all_(channels),
      inner_(inner),
      count_(channels) {}

Channels::Channels(const Invocation& call, const at::Tensor& like)
    : Channels(call.threads(), 0, like.size(1), like.size(1) > 1 ? like.stride(1) : like.numel()) {
  outer_ = like.numel() / all_ / inner_;
}

void Channels::for_each_part(int64_t unit,
                             const std::function<void(const Channels&)>& action) const {
  if (inner_ == 1) return action(*this);
  const int64_t units = kElementsForAThread / (outer_ * unit * inner_) + 1;
  parallel_for_(all_ / unit, units, [&](int64_t begin, int64_t end) {
    Channels part = *this;
    for (int64_t first = begin; first < end; first += units) {
      part.first_ = first * unit;
      part.count_ = std::min(units, end - first) * unit;
      action(part);
    }
  });
}

std::vector<Sums<double>> Channels::sums(Centered a, Centered b) const {
  const std::vector<float> zeros(count_);
  for (Centered* each : {&a, &b}) each->centers = each->centers ? each->centers : zeros.data();
  return inner_ == 1 ? sums_of_rows(a, b) : sums_of_runs(a, b);
}

std::vector<Sums<double>> Channels::sums_of_runs(Centered a, Centered b) const {
  constexpr int64_t kStretch = 512;
  const StagedPair both(a.data, b.data, kStretch);
  std::vector<Sums<double>> totals(count_);
  for (int64_t sample = 0; sample < outer_; ++sample) {
    for (int64_t channel = 0; channel < count_; ++channel) {
      for (int64_t done = 0; done < inner_; done += kStretch) {
        const int64_t count = std::min(kStretch, inner_ - done);
        const auto [first, second] = both.read(start_of(sample, channel) + done, count);
        const auto [plain, products] =
            sum_run({first, a.centers + channel}, {second, b.centers + channel}, count);
        totals[channel].plain += plain;
        totals[channel].products += products;
      }
    }
  }
  return totals;
}

std::vector<Sums<double>> Channels::sums_of_rows(Centered a, Centered b) const {
  const int64_t blocks = tuned::divide_up(outer_, kRowsInAStretch);
  std::vector<float> partial(2 * blocks * all_);
  const auto sums_of = [&](int64_t block) {
    float* const plain = &partial[2 * block * all_];
    return Sums<float*>{plain, plain + all_};
  };
  parallel_for_(blocks, kElementsForAThread / (kRowsInAStretch * all_) + 1,
                [&](int64_t begin, int64_t end) {
                  constexpr int64_t kRowsAtOnce = 16;
                  const StagedPair both(a.data, b.data, kRowsAtOnce * all_);
                  const int64_t last = std::min(end * kRowsInAStretch, outer_);
                  for (int64_t row = begin * kRowsInAStretch; row < last; row += kRowsAtOnce) {
                    const int64_t rows = std::min(kRowsAtOnce, last - row);
                    const auto [first, second] = both.read(row * all_, rows * all_);
                    add_rows({first, a.centers}, {second, b.centers}, rows, all_,
                             sums_of(row / kRowsInAStretch));
                  }
                });
  std::vector<Sums<double>> totals(all_);
  for (int64_t block = 0; block < blocks; ++block) {
    const auto [plain, products] = sums_of(block);
    for (int64_t i = 0; i < all_; ++i) {
      totals[i].plain += plain[i];
      totals[i].products += products[i];
    }
  }
  return totals;
}

void Channels::blend(Blend x, Elements out) const {
  constexpr int64_t kStretch = 2048;
  const std::vector<float> zeros(count_);
  // Calls `action` with the floats of each stretch of the elements that start there.
  const auto in_stretches = [&](int64_t start, int64_t total, int64_t most, const auto& action) {
    const StagedPair both(x.a.data, x.b, most);
    const Stage result(out, most);
    for (int64_t done = 0; done < total; done += most) {
      const int64_t count = std::min(most, total - done);
      const auto [a, b] = both.read(start + done, count);
      const BlendOfFloats part{
          {a, x.a.centers}, x.a_factors, b, x.b_factors ? x.b_factors : zeros.data(), x.addends};
      result.write(start + done, count, [&](float* floats) { action(part, count, floats); });
    }
  };
  if (inner_ == 1) {
    return parallel_for_(outer_, kElementsForAThread / all_ + 1, [&](int64_t begin, int64_t end) {
      in_stretches(begin * all_, (end - begin) * all_, tuned::round_up(kStretch, all_),
                   [&](BlendOfFloats part, int64_t count, float* floats) {
                     blend_rows(part, all_, count, floats);
                   });
    });
  }
  for (int64_t sample = 0; sample < outer_; ++sample) {
    for (int64_t channel = 0; channel < count_; ++channel) {
      in_stretches(start_of(sample, channel), inner_, kStretch,
                   [&](BlendOfFloats part, int64_t count, float* floats) {
                     blend_run(part, channel, count, floats);
                   });
    }
  }
}

}  // namespace instep::cpu
