#include "instep/advice/work.h"

#include <algorithm>

#include "instep/graph/flow.h"

namespace instep::advice {
namespace {

bool is_product(const hlo::Instruction& op) { return op.weight > 0 && op.regions.empty(); }

// Returns whether it holds any.
bool add_products(const hlo::Function& function, const hlo::Block& block, double runs, Work& work) {
  bool has_any = false;
  for (const hlo::Instruction& op : block.instructions) {
    const auto weight = static_cast<double>(std::max<int64_t>(op.weight, 1));
    for (const hlo::Block& region : op.regions)
      has_any |= add_products(function, region, runs * weight, work);
    if (!is_product(op)) continue;
    has_any = true;
    const hlo::DType dtype = function.types[op.operands[0]].dtype;
    double& flops = byte_size(dtype) <= 2   ? work.narrow_flops
                    : byte_size(dtype) == 4 ? work.float_flops[static_cast<size_t>(op.precision)]
                                            : work.double_flops;
    flops += 2 * runs * weight;
    for (const auto* values : {&op.operands, &op.results}) {
      for (const int value : *values) {
        // A result that is wider than the operands is narrowed before it is stored.
        const int64_t bytes = hlo::element_count(function.types[value].shape) * byte_size(dtype);
        work.traffic_bytes += runs * static_cast<double>(bytes);
      }
    }
  }
  return has_any;
}

// Whether its results must be in memory before anything uses them.
bool ends_fusion(const graph::Fragment& call) {
  return call.has_effect ||
         std::ranges::any_of(call.function.body.instructions, [](const auto& op) {
           return !op.regions.empty() || op.name == "stablehlo.custom_call";
         });
}

// Under SPMD, a call is taken to be divided as finely as any of its arrays.
double share_of(const graph::Program& program, const graph::Flow& flow, size_t call) {
  int64_t parts = 1;
  const auto note = [&](int array) {
    const hlo::Sharding& sharding = *program.shardings[array];
    if (!sharding.is_manual()) parts = std::max(parts, sharding.part_count());
  };
  if (program.shardings.empty()) return 1;
  std::ranges::for_each(flow.operands(call), note);
  for (int array = flow.first_result[call]; array < flow.first_result[call + 1]; ++array)
    note(array);
  return 1 / static_cast<double>(parts);
}

}  // namespace

Work::Work(const graph::Program& program) {
  const graph::Flow flow(program);
  struct Array {
    bool is_stored = false;
    bool is_from_product = false;
    bool has_fused_reader = false;
  };
  std::vector<Array> arrays(flow.types.size());
  for (size_t call = 0; call < program.calls.size(); ++call) {
    const graph::Fragment& fragment = *program.calls[call];
    const bool multiplies = add_products(fragment.function, fragment.function.body,
                                         share_of(program, flow, call), *this);
    for (const int operand : flow.operands(call)) {
      arrays[operand].is_stored |= multiplies || fragment.has_effect;
      arrays[operand].has_fused_reader |= !multiplies;
    }
    for (int result = flow.first_result[call]; result < flow.first_result[call + 1]; ++result) {
      arrays[result] = {
          .is_stored = multiplies || ends_fusion(fragment) || flow.output[result] >= 0,
          .is_from_product = multiplies};
    }
  }
  for (size_t i = 0; i < arrays.size(); ++i) {
    const bool is_input = i < program.inputs.size();
    if (!is_input && !arrays[i].is_stored) continue;
    const int passes =
        int{!is_input && !arrays[i].is_from_product} + int{arrays[i].has_fused_reader};
    traffic_bytes += static_cast<double>(passes * flow.bytes[i]);
  }
}

}  // namespace instep::advice
