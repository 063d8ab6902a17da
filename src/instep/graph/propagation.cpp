#include "instep/graph/propagation.h"

#include <algorithm>
#include <unordered_map>

#include <c10/util/Exception.h>

#include "instep/graph/flow.h"
#include "instep/hlo/division.h"
#include "instep/hlo/syntax.h"

namespace instep::graph {
namespace {

using hlo::Sharding;

// The shardings that need no asking: those of inputs, of marks, and of what follows from manual
// parts. The rest are null.
hlo::Shardings given_shardings(const Program& program, const Flow& flow, hlo::Shardings known) {
  known.resize(flow.types.size());
  for (size_t call = 0; call < program.calls.size(); ++call) {
    const Sharding* result = nullptr;
    for (const int operand : flow.operands(call)) {
      if (known[operand] && known[operand]->is_manual()) result = known[operand];
    }
    if (const Mark& mark = program.calls[call]->mark; mark.sharding)
      result = mark.kind == Mark::Kind::kToManual ? Sharding::manual(mark.mesh) : mark.sharding;
    std::fill(known.begin() + flow.first_result[call], known.begin() + flow.first_result[call + 1],
              result);
  }
  return known;
}

// Null if all are whole.
const hlo::DeviceMesh* commonest_mesh(const hlo::Shardings& shardings) {
  std::unordered_map<const hlo::DeviceMesh*, int> counts{{nullptr, 0}};
  const hlo::DeviceMesh* found = nullptr;
  for (const Sharding* each : shardings) {
    if (!each || each->is_whole()) continue;
    if (const int count = ++counts[each->mesh()]; count > counts[found]) found = each->mesh();
  }
  return found;
}

std::vector<const hlo::DeviceMesh*> meshes_among(const hlo::Shardings& given) {
  std::vector meshes{commonest_mesh(given)};
  for (const Sharding* each : given) {
    const hlo::DeviceMesh* mesh = each ? each->in_order()->mesh() : nullptr;
    if (mesh && std::ranges::count(meshes, mesh) == 0) meshes.push_back(mesh);
  }
  return meshes;
}

class Question {
 public:
  Question(const Program& program, const Flow& flow, int devices, Propagation& answer)
      : devices_(devices), answer_(answer), arrays_(flow.types.size()) {
    const hlo::Shardings& known = answer.of_arrays;
    for (size_t array = 0; array < program.inputs.size(); ++array)
      define(array, parameter(program.inputs[array]));
    for (size_t call = 0; call < program.calls.size(); ++call) {
      const Fragment& fragment = *program.calls[call];
      const std::span operands = flow.operands(call);
      const bool takes_parts =
          std::ranges::any_of(operands, [&](int i) { return known[i] && known[i]->is_manual(); });
      hlo::Values results;
      if (takes_parts || fragment.mark.kind != Mark::Kind::kDivide) {
        for (const hlo::Type& type : fragment.results) results.push_back(parameter(type));
      } else {
        results = include(fragment, operands, answer.of_kernels[call]);
      }
      for (size_t i = 0; i < fragment.results.size(); ++i)
        define(flow.first_result[call] + i, results[i]);
      if (!fragment.mark.sharding || takes_parts) continue;
      // A constraint that nothing uses would be dropped before it could propagate.
      const bool is_of_operand = fragment.mark.kind == Mark::Kind::kToManual;
      ask(is_of_operand ? constrained(arrays_[operands[0]], fragment.mark.sharding->in_order())
                        : arrays_[flow.first_result[call]],
          nullptr);
    }
  }

  void put_to(const Oracle& oracle, std::span<const hlo::DeviceMesh* const> meshes) {
    const hlo::Function function = builder_.finish({});
    if (function.used_parameters.empty()) return;
    const auto tiles = oracle("func.func public @main" + definition_of(function));
    TORCH_CHECK(tiles.size() == function.used_parameters.size(),
                "This PJRT plugin does not say how it divides a program, so it cannot run SPMD.");
    for (const auto& [parameter, rank, place] : asked_) {
      const auto& [grid, devices] =
          tiles[std::ranges::lower_bound(function.used_parameters, parameter) -
                function.used_parameters.begin()];
      if (place) *place = Sharding::of_tiles(grid, devices, rank, meshes);
    }
  }

 private:
  struct Asked {
    int parameter;
    int64_t rank;
    const Sharding** place;
  };

  hlo::Value parameter(hlo::Type type) {
    ++parameter_count_;
    return builder_.parameter(std::move(type));
  }

  void define(size_t array, hlo::Value x) {
    const Sharding*& known = answer_.of_arrays[array];
    arrays_[array] = known && !known->is_manual() ? constrained(x, known->in_order()) : x;
    if (!known) ask(x, &known);
  }

  void ask(hlo::Value x, const Sharding** place) {
    if (x.count() <= 1) return;
    // Shardy divides a parameter only evenly.
    hlo::Type roomy = x.type();
    double count = 1;
    for (int64_t& size : roomy.shape) {
      if (size > 1) size = (size + devices_ - 1) / devices_ * devices_;
      count *= static_cast<double>(size);
    }
    const hlo::Value twin = cut_to(parameter(count < 0x1p56 ? roomy : x.type()), x.shape());
    for (const hlo::Value member : {x, twin})
      builder_.emit("sdy.sharding_group", {member}, {}, {{"group_id", std::ssize(asked_)}});
    asked_.push_back({parameter_count_ - 1, x.rank(), place});
  }

  hlo::Values include(const Fragment& fragment, std::span<const int> operands,
                      std::vector<hlo::Shardings>& of_kernels) {
    hlo::Values arguments;
    for (const auto& [kind, type] : fragment.parameters) {
      if (kind == Parameter::Kind::kArray) {
        arguments.push_back(arrays_[operands[0]]);
        operands = operands.subspan(1);
        continue;
      }
      hlo::Value& number = numbers_[number_buffer_of(type.dtype)];
      arguments.push_back(number = number ? number : parameter(type));
    }
    return builder_.include(
        fragment.function, arguments,
        [&](const hlo::Instruction& call, hlo::Values terms, std::vector<hlo::Type> types) {
          const hlo::Values results = hlo::Division(call, terms, std::move(types)).emit_stand_in();
          terms.insert(terms.end(), results.begin(), results.end());
          hlo::Shardings& places = of_kernels.emplace_back(terms.size());
          for (size_t i = 0; i < terms.size(); ++i) ask(terms[i], &places[i]);
          return results;
        });
  }

  int devices_;
  Propagation& answer_;
  hlo::Builder builder_;
  hlo::Values arrays_;
  std::array<hlo::Value, kNumberDTypes.size()> numbers_;
  int parameter_count_ = 0;
  std::vector<Asked> asked_;
};

}  // namespace

Propagation propagate(const Program& program, const hlo::Shardings& inputs, int devices,
                      const Oracle& oracle) {
  const Flow flow(program);
  Propagation found{.of_arrays = given_shardings(program, flow, inputs)};
  found.of_kernels.resize(program.calls.size());
  if (const hlo::DeviceMesh* mesh = commonest_mesh(found.of_arrays)) {
    found.devices = mesh->devices;
    const hlo::Shape partitions = hlo::inverse(found.devices);
    for (const Sharding*& each : found.of_arrays)
      each = each ? each->renumbered(partitions) : nullptr;
    const auto meshes = meshes_among(found.of_arrays);
    Question(program, flow, devices, found).put_to(oracle, meshes);
  }
  std::ranges::replace(found.of_arrays, nullptr, Sharding::whole());
  for (std::vector<hlo::Shardings>& kernels : found.of_kernels) {
    for (hlo::Shardings& terms : kernels) std::ranges::replace(terms, nullptr, Sharding::whole());
  }
  return found;
}

}  // namespace instep::graph
