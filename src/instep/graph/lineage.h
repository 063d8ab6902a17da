#pragma once

#include <algorithm>
#include <cstdint>

#include "instep/hlo/type.h"

namespace instep::graph {

// What an array descends from, as far as that tells how the replicas' copies of it relate.
struct Lineage {
  enum class Statistic : uint8_t {
    kNone,
    // Linear in means over the batch, so the replicas' average is one device's value.
    kMean,
    // Any other function of such a mean, or another reduction over the batch.
    kOther,
  };

  // Data that may be this replica's own, as all that is uploaded may.
  bool has_local_data = true;
  bool has_averaged_gradient = false;
  // Those that a backward pass has used, such as dropout's, count as local data instead.
  bool has_random_numbers = false;
  Statistic statistic = Statistic::kNone;
};

// That of what all replicas hold alike.
inline constexpr Lineage kCommonLineage{.has_local_data = false};

// How an op passes lineages on.
struct Descent {
  enum class Form : uint8_t {
    kOther,
    kLinear,
    kBatchMean,
    kBatchSum,
    kBatchReduction,
    kCollective
  };

  // `operands` is a range of pointers to values. A mean among them that is put to use, and not
  // only added up, stops being one: averaging it later could not mend what came of it.
  template <class Operands>
  Lineage of(const Operands& operands, bool is_in_backward) const {
    using enum Lineage::Statistic;
    if (form == Form::kCollective) return kCommonLineage;
    Lineage result{.has_local_data = false, .has_random_numbers = is_random};
    for (const auto& operand : operands) {
      const Lineage& each = operand->lineage;
      result.has_local_data |= each.has_local_data;
      result.has_averaged_gradient |= each.has_averaged_gradient;
      result.has_random_numbers |= each.has_random_numbers;
      if (each.statistic > result.statistic) result.statistic = each.statistic;
    }
    if (is_in_backward) return {.has_averaged_gradient = result.has_averaged_gradient};
    if (result.statistic == kMean && !keeps_means(operands)) {
      result.statistic = kOther;
      for (const auto& operand : operands) {
        if (operand->lineage.statistic == kMean) operand->lineage.statistic = kOther;
      }
    }
    if (result.statistic == kNone && form == Form::kBatchMean) result.statistic = kMean;
    const bool reduces = form == Form::kBatchSum || form == Form::kBatchReduction;
    if (result.statistic == kNone && reduces && result.has_local_data) result.statistic = kOther;
    return result;
  }

  // An array that is larger than the means beside it is taken for a batch.
  template <class Operands>
  bool keeps_means(const Operands& operands) const {
    int64_t largest_mean = 0;
    int64_t largest_other = 0;
    for (const auto& operand : operands) {
      const Lineage& each = operand->lineage;
      const bool is_mean = each.statistic == Lineage::Statistic::kMean;
      if (!is_mean && !each.has_local_data) continue;
      int64_t& largest = is_mean ? largest_mean : largest_other;
      largest = std::max(largest, hlo::element_count(operand->type.shape));
    }
    const bool is_linear = form != Form::kOther && form != Form::kBatchReduction;
    return is_linear && (writes_in_place || largest_other <= largest_mean);
  }

  Form form = Form::kOther;
  bool writes_in_place = false;
  bool is_random = false;
};

}  // namespace instep::graph
