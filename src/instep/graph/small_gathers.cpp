#include "instep/graph/small_gathers.h"

#include <algorithm>
#include <map>

#include "instep/graph/flow.h"
#include "instep/hlo/division.h"
#include "instep/hlo/ops.h"

namespace instep::graph {
namespace {

// Beyond the first, copying outweighs meeting. The second bounds what stays whole for the step.
constexpr int64_t kMostBytesOfOne = 128 << 10;
constexpr int64_t kMostBytesOfAll = 4 << 20;

// The one dimension that is divided, and evenly. Or -1.
int64_t divided_dim(const hlo::Type& type, const hlo::Sharding& sharding) {
  if (sharding.is_whole() || sharding.is_manual() || sharding.in_order() != &sharding ||
      sharding.held(type) != type) {
    return -1;
  }
  for (int64_t dim = 0; dim < type.rank(); ++dim) {
    if (sharding.tiles(dim) == sharding.part_count()) return dim;
  }
  return -1;
}

// The places among a fragment's arrays of those that a kernel takes whole, though they are divided.
std::vector<int64_t> gathered_arrays(const Fragment& fragment,
                                     const std::vector<hlo::Shardings>& of_kernels) {
  const hlo::Function& function = fragment.function;
  std::map<int, int64_t> place_of;
  for (int64_t i = 0, arrays = 0; i < std::ssize(fragment.parameters); ++i) {
    if (fragment.parameters[i].kind == Parameter::Kind::kArray)
      place_of[function.body.arguments[i]] = arrays++;
  }
  std::vector<int64_t> places;
  for (auto wanted = of_kernels.begin(); const hlo::Instruction& op : function.body.instructions) {
    const bool moves = op.name == "stablehlo.transpose" || op.name == "stablehlo.reshape";
    if (moves && place_of.contains(op.operands[0]))
      place_of[op.results[0]] = place_of.at(op.operands[0]);
    if (op.rule.empty()) continue;
    hlo::Builder builder;
    hlo::Values operands;
    std::vector<hlo::Type> results;
    for (const int id : op.operands) operands.push_back(builder.parameter(function.types[id]));
    for (const int id : op.results) results.push_back(function.types[id]);
    for (const size_t i : hlo::Division(op, operands, results).gathered_operands(*wanted++)) {
      if (place_of.contains(op.operands[i])) places.push_back(place_of.at(op.operands[i]));
    }
  }
  return places;
}

// For arrays of one dtype that the same axes divide, each along its own dimension.
hlo::Values gathered_together(const hlo::Values& arrays, const hlo::Shardings& shardings) {
  hlo::Dims dims;
  for (size_t i = 0; i < arrays.size(); ++i)
    dims.push_back(divided_dim(arrays[i].type(), *shardings[i]));
  const hlo::DeviceMesh* mesh = shardings[0]->mesh();
  const hlo::Sharding* by_rows = hlo::Sharding::on(mesh, {shardings[0]->axes(dims[0])});
  const auto in_one_row = [&](hlo::Values own) {
    for (size_t i = 0; i < own.size(); ++i) own[i] = flatten(move_dim(own[i], dims[i], 0));
    return hlo::Values{unsqueeze(concatenate(own, 0), 0)};
  };
  const hlo::Value rows = constrained(
      on_each_device(*mesh, arrays, shardings, {by_rows}, in_one_row)[0], hlo::Sharding::whole());
  hlo::Values whole;
  for (int64_t i = 0, begin = 0; i < std::ssize(arrays); ++i) {
    const int64_t end = begin + arrays[i].count() / rows.size(0);
    const hlo::Shape shape = move_dim(arrays[i], dims[i], 0).shape();
    whole.push_back(move_dim(reshape(slice_dim(rows, 1, begin, end), shape), 0, dims[i]));
    begin = end;
  }
  return whole;
}

// Inputs that can travel together.
using Bundle = std::vector<int>;

FragmentPtr gather_of(const std::vector<Bundle>& bundles, const Program& program,
                      const hlo::Shardings& shardings) {
  Fragment fragment{.op = "instep::small_operands"};
  hlo::Builder builder;
  hlo::Values results;
  for (const Bundle& bundle : bundles) {
    hlo::Values arrays;
    hlo::Shardings own;
    for (const int input : bundle) {
      fragment.parameters.push_back({Parameter::Kind::kArray, program.inputs[input]});
      arrays.push_back(builder.parameter(program.inputs[input]));
      own.push_back(shardings[input]);
    }
    std::ranges::copy(gathered_together(arrays, own), std::back_inserter(results));
  }
  fragment.results = types_of(results);
  fragment.function = builder.finish(results);
  return intern(std::move(fragment));
}

// Those of more than one input, among the small ones that come over those wires.
std::vector<Bundle> bundles_of(const std::vector<size_t>& wires, const Program& program,
                               const hlo::Shardings& shardings) {
  const auto kind_of = [&](int input) {
    const hlo::Type& type = program.inputs[input];
    const hlo::Sharding& sharding = *shardings[input];
    return std::tuple(type.dtype, sharding.mesh(), sharding.axes(divided_dim(type, sharding)));
  };
  std::vector<Bundle> bundles;
  std::vector<bool> is_taken(program.inputs.size());
  for (int64_t bytes = 0; const size_t wire : wires) {
    const int input = program.wiring[wire];
    if (is_taken[input]) continue;
    bytes += program.inputs[input].bytes();
    if (bytes > kMostBytesOfAll) break;
    is_taken[input] = true;
    const auto own = std::ranges::find(bundles, kind_of(input),
                                       [&](const Bundle& each) { return kind_of(each[0]); });
    (own == bundles.end() ? bundles.emplace_back() : *own).push_back(input);
  }
  std::erase_if(bundles, [](const Bundle& each) { return each.size() == 1; });
  return bundles;
}

}  // namespace

void merge_small_gathers(Program& program, Propagation& found) {
  const Flow flow(program);
  const int inputs = flow.first_result[0];
  const auto is_small = [&](int array) {
    return array < inputs && flow.bytes[array] > 0 && flow.bytes[array] <= kMostBytesOfOne &&
           divided_dim(program.inputs[array], *found.of_arrays[array]) >= 0;
  };
  std::vector<size_t> wires;
  Line line = nullptr;
  for (size_t call = 0; call < program.calls.size(); ++call) {
    if (found.of_kernels[call].empty() || std::ranges::none_of(flow.operands(call), is_small))
      continue;
    for (const int64_t place : gathered_arrays(*program.calls[call], found.of_kernels[call])) {
      if (is_small(flow.operands(call)[place])) wires.push_back(flow.first_wire[call] + place);
    }
    if (!line && !wires.empty()) line = program.lines[call];
  }
  const std::vector<Bundle> bundles = bundles_of(wires, program, found.of_arrays);
  if (bundles.empty()) return;

  std::vector<int> gathered;
  for (const Bundle& bundle : bundles) std::ranges::copy(bundle, std::back_inserter(gathered));
  const auto renumber = [&](int& array) {
    if (array >= inputs) array += static_cast<int>(gathered.size());
  };
  std::ranges::for_each(program.wiring, renumber);
  for (Program::Output& output : program.outputs) renumber(output.array);
  for (const size_t wire : wires) {
    const auto place = std::ranges::find(gathered, program.wiring[wire]);
    if (place != gathered.end())
      program.wiring[wire] = inputs + static_cast<int>(place - gathered.begin());
  }
  program.wiring.insert(program.wiring.begin(), gathered.begin(), gathered.end());
  program.calls.insert(program.calls.begin(), gather_of(bundles, program, found.of_arrays));
  program.lines.insert(program.lines.begin(), line);
  if (program.backward_end > 0) ++program.backward_end;
  found.of_arrays.insert(found.of_arrays.begin() + inputs, gathered.size(), hlo::Sharding::whole());
  found.of_kernels.emplace(found.of_kernels.begin());
}

}  // namespace instep::graph
