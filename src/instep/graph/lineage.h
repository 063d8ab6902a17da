#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>

#include <c10/util/Exception.h>

#include "instep/hlo/sharding.h"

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

  // What it is to a tensor group. Where two meet, the later one wins.
  enum class Extent : uint8_t {
    kWhole,
    // It follows from a layer's output that is split, and stands for the whole.
    kWholeOfParts,
    // It follows from a part that has its own shape, and so differs among the members.
    kOwnPart,
  };

  // Data that may be this replica's own, as all that is uploaded may.
  bool has_local_data = true;
  bool has_averaged_gradient = false;
  // Those that a backward pass has used, such as dropout's, count as local data instead.
  bool has_random_numbers = false;
  Statistic statistic = Statistic::kNone;
  Extent extent = Extent::kWhole;
  // The number of a stand-in for what only another stage of a pipeline has, or -1.
  int32_t stand_in = -1;
  // Under SPMD, the mesh of the manual parts that it follows from, or null.
  const hlo::DeviceMesh* manual_mesh = nullptr;
  // A mean shares this with all that follows from it alone. It is set once any of them is applied
  // to other data, as averaging the mean later cannot mend what came of that.
  std::shared_ptr<bool> was_applied = nullptr;
};

// Either may be null.
inline const hlo::DeviceMesh* common_mesh(const hlo::DeviceMesh* a, const hlo::DeviceMesh* b) {
  TORCH_CHECK_VALUE(!a || !b || a->devices == b->devices,
                    "Manual shardings of meshes whose devices are in different orders cannot be "
                    "mixed. Use one mesh.");
  return a ? a : b;
}

// That of what all replicas hold alike.
inline const Lineage kCommonLineage{.has_local_data = false};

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

  // `operands` is a range of pointers to values.
  template <class Operands>
  Lineage of(const Operands& operands, bool is_in_backward) const {
    using enum Lineage::Statistic;
    int32_t stand_in = -1;
    for (const auto& operand : operands) stand_in = std::max(stand_in, operand->lineage.stand_in);
    if (form == Form::kCollective) return {.has_local_data = false, .stand_in = stand_in};
    Lineage result{.has_local_data = false, .has_random_numbers = is_random, .stand_in = stand_in};
    for (const auto& operand : operands) {
      const Lineage& each = operand->lineage;
      result.has_local_data |= each.has_local_data;
      result.has_averaged_gradient |= each.has_averaged_gradient;
      result.has_random_numbers |= each.has_random_numbers;
      result.statistic = std::max(result.statistic, each.statistic);
      if (each.manual_mesh) result.manual_mesh = common_mesh(result.manual_mesh, each.manual_mesh);
      result.extent = std::max(result.extent, each.extent);
      if (each.was_applied && (!result.was_applied || *each.was_applied))
        result.was_applied = each.was_applied;
    }
    if (is_in_backward) {
      // A checkpoint's second pass is here too, and its parts still differ among the members.
      const bool is_own = result.extent == Lineage::Extent::kOwnPart;
      return {.has_averaged_gradient = result.has_averaged_gradient,
              .extent = is_own ? Lineage::Extent::kOwnPart : Lineage::Extent::kWhole,
              .manual_mesh = result.manual_mesh};
    }
    if (result.was_applied && applies_a_mean(operands)) {
      for (const auto& operand : operands) {
        if (operand->lineage.was_applied) *operand->lineage.was_applied = true;
      }
      result.was_applied = nullptr;
      result.statistic = kOther;
    }
    if (result.statistic == kMean && !is_linear()) result.statistic = kOther;
    if (result.statistic == kNone && form == Form::kBatchMean) {
      result.statistic = kMean;
      result.was_applied = std::make_shared<bool>(false);
    }
    const bool reduces = form == Form::kBatchSum || form == Form::kBatchReduction;
    if (result.statistic == kNone && reduces && result.has_local_data) result.statistic = kOther;
    return result;
  }

  bool is_linear() const { return form != Form::kOther && form != Form::kBatchReduction; }

  // A mean may be added to an array of its own size, as in a moving average, or meet a scalar.
  template <class Operands>
  bool applies_a_mean(const Operands& operands) const {
    int64_t largest_mean = 0;
    int64_t largest_other = 0;
    for (const auto& operand : operands) {
      const Lineage& each = operand->lineage;
      if (!each.was_applied && !each.has_local_data) continue;
      int64_t& largest = each.was_applied ? largest_mean : largest_other;
      largest = std::max(largest, hlo::element_count(operand->type.shape));
    }
    return is_linear() ? !writes_a_part && largest_other > largest_mean : largest_other > 1;
  }

  Form form = Form::kOther;
  // Then the whole of what it writes to is an operand, whatever the size of that part.
  bool writes_a_part = false;
  bool is_random = false;
};

}  // namespace instep::graph
