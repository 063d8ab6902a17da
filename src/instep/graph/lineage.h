#pragma once

#include <cstdint>

namespace instep::graph {

// What an array descends from, as far as that tells how the replicas' copies of it relate.
struct Lineage {
  enum class Statistic : uint8_t {
    kNone,
    // Linear in means over the batch, so the replicas' average is one device's value.
    kMean,
    // Any other function of such a mean.
    kOther,
  };

  // Data that may be this replica's own, as all that is uploaded may.
  bool has_local_data = true;
  bool has_averaged_gradient = false;
  bool has_random_numbers = false;
  Statistic statistic = Statistic::kNone;
};

// That of what all replicas hold alike.
inline constexpr Lineage kCommonLineage{.has_local_data = false};

// How an op passes lineages on.
struct Descent {
  enum class Form : uint8_t { kOther, kLinear, kBatchMean, kCollective };

  // `operands` is a range of pointers to what has a `lineage`.
  template <class Operands>
  Lineage of(const Operands& operands, bool is_in_backward) const {
    using enum Lineage::Statistic;
    if (form == Form::kCollective) return kCommonLineage;
    Lineage result{.has_local_data = is_in_backward, .has_random_numbers = is_random};
    for (const auto& operand : operands) {
      const Lineage& each = operand->lineage;
      result.has_local_data |= each.has_local_data;
      result.has_averaged_gradient |= each.has_averaged_gradient;
      result.has_random_numbers |= each.has_random_numbers;
      if (each.statistic > result.statistic) result.statistic = each.statistic;
    }
    if (form == Form::kOther && result.statistic == kMean) result.statistic = kOther;
    if (form == Form::kBatchMean && result.statistic == kNone) result.statistic = kMean;
    return result;
  }

  Form form = Form::kOther;
  bool is_random = false;
};

}  // namespace instep::graph
