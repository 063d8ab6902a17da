// A model's last product, its cross entropy and their gradients, a band of rows at a time. A band
// is one block of the sums over rows, so the bits are those of the calls that target/cpu/head.cpp
// replaces.

#include "instep/target/cpu/head.h"

#include <cmath>

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "instep/base/processor.h"
#include "instep/cpu/channels.h"
#include "instep/cpu/staging.h"
#include "instep/cpu/tuned/kernels.h"

namespace instep::cpu {
namespace {

using target::HeadGradient;
using tuned::Matrix;
using tuned::Table;

// Some rows of a matrix.
class Selection {
 public:
  Selection(const Matrix& matrix, const Table& rows)
      : matrix_(matrix), rows_(hlo::pick(matrix.rows, rows)) {}
  Matrix operator*() const { return {matrix_.data, rows_, matrix_.columns}; }

 private:
  Matrix matrix_;
  Table rows_;
};

// Those of the logits, and then of their gradient.
struct Band {
  // The rows that it holds, among those from `begin` to `end`. The others have no label.
  int64_t begin;
  int64_t end;
  Table rows;
  Matrix logits;
};

// One result that is made from the logits' gradient.
class Gradient {
 public:
  Gradient(HeadGradient kind, const at::Tensor& other, const at::Tensor& result)
      : kind_(kind), other_(other), result_(result), sums_(result) {
    if (kind == HeadGradient::kBias) {
      sums_ = at::zeros({result.numel()}, at::kDouble);
    } else if (sums_over_rows() && result.scalar_type() != at::kFloat) {
      sums_ = at::empty(result.sizes(), at::kFloat);
    }
  }

  void add(const Band& band, const ParallelFor& parallel_for) const {
    if (kind_ == HeadGradient::kBias) return add_rows(band, parallel_for);
    const bool is_transposed =
        kind_ == HeadGradient::kRowsTransposed || kind_ == HeadGradient::kClassesTransposed;
    const Matrices others(is_transposed ? other_.t() : other_);
    const Matrices results(is_transposed ? sums_.t() : sums_);
    const Selection chosen((sums_over_rows() ? others : results)[0], band.rows);
    tuned::Product product{band.logits, others[0], *chosen};
    if (sums_over_rows()) {
      product = {band.logits.transposed(), *chosen, results[0], nullptr, band.begin > 0};
    } else if (std::ssize(band.rows) < band.end - band.begin) {
      sums_.slice(is_transposed ? 1 : 0, band.begin, band.end).zero_();
    }
    tuned::multiply(is_transposed ? product.transposed() : product, parallel_for);
  }

  void finish() const {
    if (!sums_.is_same(result_)) result_.copy_(sums_.to(at::kFloat).view(result_.sizes()));
  }

 private:
  bool sums_over_rows() const {
    return kind_ == HeadGradient::kClasses || kind_ == HeadGradient::kClassesTransposed;
  }

  void add_rows(const Band& band, const ParallelFor& parallel_for) const {
    const int64_t classes = band.logits.width();
    for (auto first = band.rows.begin(); first != band.rows.end();) {
      const auto end = std::lower_bound(first, band.rows.end(),
                                        tuned::round_up(*first + 1, Channels::kRowsInAStretch));
      const Elements rows = band.logits.row(first - band.rows.begin());
      const auto sums = Channels(parallel_for, end - first, classes, 1).sums({rows}, {rows});
      auto* const totals = sums_.data_ptr<double>();
      for (int64_t i = 0; i < classes; ++i) totals[i] += sums[i].plain;
      first = end;
    }
  }

  HeadGradient kind_;
  const at::Tensor& other_;
  const at::Tensor& result_;
  // The result itself, unless that is too narrow to add to.
  at::Tensor sums_;
};

// The inputs are the product's three, the labels, the gradient of the first result, and each
// gradient's other operand. The results are each label's log-probability, the gradients, and room
// for a band.
void head(const Kernel& kernel) {
  const at::Tensor& hidden = kernel.inputs[0];
  const Matrices left(hidden);
  const Matrices right(kernel.inputs[1]);
  const at::Tensor bias = as_floats(kernel.inputs[2]);
  const auto labels = kernel.inputs[3].accessor<int64_t, 1>();
  const at::Tensor grads = as_floats(kernel.inputs[4]);
  const Matrices room(kernel.outputs.back());
  const int64_t classes = kernel.inputs[1].size(1);
  const ParallelFor parallel_for = kernel.call.threads();
  float* const picked = floats(kernel.outputs[0].zero_());
  std::vector<Gradient> gradients;
  for (const int64_t kind : kernel.list("gradients")) {
    const size_t i = gradients.size();
    gradients.emplace_back(static_cast<HeadGradient>(kind), kernel.inputs[5 + i],
                           kernel.outputs[1 + i]);
  }
  // A row with no label adds only zeros to the gradients, unless it is not finite.
  const auto counts = [&](int64_t row) {
    return labels[row] >= 0 ||
           (grads.defined() && !std::isfinite(hidden[row].sum(at::kFloat).item<float>()));
  };

  const Format format = format_of(hidden);
  const int64_t depth = tuned::Product::block_depth(hidden.size(0), format);
  for (int64_t begin = 0; begin < hidden.size(0); begin += depth) {
    Band band{begin, std::min(begin + depth, hidden.size(0))};
    for (int64_t row = band.begin; row < band.end; ++row) {
      // The sums' bits depend on which rows are paired.
      const int64_t partner = multiplies_pairs(format) ? std::min(row ^ 1, band.end - 1) : row;
      if (counts(row) || (partner != row && counts(partner))) band.rows.push_back(row);
    }
    band.logits = room[0].with_rows(0, std::ssize(band.rows));
    tuned::multiply({*Selection(left[0], band.rows), right[0], band.logits, floats(bias)},
                    parallel_for);
    parallel_for(band.logits.height(), kElementsForAThread / classes + 1,
                 [&](int64_t first, int64_t end) {
                   const Stage logits(band.logits.data, classes);
                   for (int64_t i = first; i < end; ++i) {
                     const int64_t row = band.rows[i];
                     const int64_t start = band.logits.rows[i];
                     const auto pick = [&](float* grad) {
                       picked[row] = tuned::kernels().label_log_probability(
                           logits.read(start, classes), classes, labels[row],
                           grad ? floats(grads)[row] : 0, grad);
                     };
                     grads.defined() ? logits.write(start, classes, pick) : pick(nullptr);
                   }
                 });
    for (const Gradient& gradient : gradients) gradient.add(band, parallel_for);
  }
  for (const Gradient& gradient : gradients) gradient.finish();
}

INSTEP_CPU_HANDLER("head", head);

}  // namespace
}  // namespace instep::cpu
