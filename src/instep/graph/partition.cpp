#include "instep/graph/partition.h"

#include <algorithm>
#include <unordered_map>

#include "instep/graph/flow.h"
#include "instep/hlo/division.h"
#include "instep/hlo/ops.h"

namespace instep::graph {
namespace {

using hlo::Sharding;
using hlo::Shardings;
using hlo::Values;

// One call, with the shardings of its parameters, its results and its kernels.
struct Site {
  Key key() const {
    Key words{fragment.id};
    const auto add = [&](const Shardings& some) {
      for (const Sharding* each : some) words.push_back(reinterpret_cast<int64_t>(each));
    };
    add(of_parameters);
    add(of_results);
    std::ranges::for_each(of_kernels, add);
    return words;
  }

  FragmentPtr divided() const {
    Fragment made{.op = fragment.op, .checks = fragment.checks};
    hlo::Builder builder;
    Values held;
    for (size_t i = 0; const auto& [kind, type] : fragment.parameters) {
      held.push_back(builder.parameter(of_parameters[i++]->held(type)));
      made.parameters.push_back({kind, held.back().type()});
    }
    const auto manual = std::ranges::find_if(of_parameters, &Sharding::is_manual);
    const Values results = fragment.mark.kind == Mark::Kind::kToManual     ? to_parts(held[0])
                           : fragment.mark.kind == Mark::Kind::kFromManual ? from_parts(held[0])
                           : manual != of_parameters.end() ? on_parts(held, *manual)
                                                           : on_whole(builder, held);
    made.results = types_of(results);
    made.results.resize(fragment.results.size());
    made.function = builder.finish(results);
    return intern(std::move(made));
  }

  // Manual parts stay stacked.
  hlo::Value argument(size_t i, hlo::Value x) const {
    if (of_parameters[i]->is_manual()) return x;
    const Sharding* here = of_parameters[i]->in_order();
    const hlo::Shape& shape = fragment.parameters[i].type.shape;
    if (here != of_parameters[i]) x = constrained(x, here);
    return x.shape() == shape ? x : constrained(cut_to(x, shape), here);
  }

  hlo::Value as_held(hlo::Value x, const Sharding* sharding) const {
    const Sharding* here = sharding->in_order();
    const hlo::Shape shape = sharding->held(x.type()).shape;
    x = constrained(x, here);
    if (x.shape() != shape) x = constrained(padded_to(x, shape), here);
    return here == sharding ? x : constrained(x, sharding);
  }

  Values include(hlo::Builder& builder, const Values& arguments) const {
    size_t next = 0;
    return builder.include(
        fragment.function, arguments,
        [&](const hlo::Instruction& call, Values operands, std::vector<hlo::Type> types) {
          const hlo::Division division(call, std::move(operands), std::move(types));
          return of_kernels.empty() ? division.emit_as_it_is() : division.emit(of_kernels[next++]);
        });
  }

  Values on_whole(hlo::Builder& builder, Values held) const {
    for (size_t i = 0; i < held.size(); ++i) held[i] = argument(i, held[i]);
    Values results = include(builder, held);
    for (size_t i = 0; i < of_results.size(); ++i) results[i] = as_held(results[i], of_results[i]);
    return results;
  }

  Values on_parts(Values held, const Sharding* manual) const {
    Shardings given;
    for (size_t i = 0; i < held.size(); ++i) {
      held[i] = argument(i, held[i]);
      given.push_back(of_parameters[i]->is_manual() ? manual : Sharding::whole());
    }
    const Shardings stacked(fragment.function.body.results.size(), manual);
    Values results = on_each_device(*manual->mesh(), held, given, stacked, [&](Values own) {
      for (size_t i = 0; i < own.size(); ++i)
        own[i] = reshape(own[i], fragment.parameters[i].type.shape);
      Values made = include(own[0].builder(), own);
      for (hlo::Value& x : made) x = unsqueeze(x, 0);
      return made;
    });
    for (hlo::Value& verdict : std::span(results).subspan(of_results.size()))
      verdict = reduce_max(verdict, {0});
    return results;
  }

  const Sharding* manual_of_mark() const {
    return Sharding::manual(fragment.mark.mesh)->renumbered(partitions);
  }

  Values to_parts(hlo::Value held) const {
    const Sharding* divided = fragment.mark.sharding->renumbered(partitions);
    return on_each_device(*manual_of_mark()->mesh(), {as_held(argument(0, held), divided)},
                          {divided}, of_results,
                          [](const Values& own) { return Values{unsqueeze(own[0], 0)}; });
  }

  Values from_parts(hlo::Value held) const {
    const Sharding* given = of_parameters[0]->is_manual() ? manual_of_mark() : Sharding::whole();
    return on_each_device(*manual_of_mark()->mesh(), {argument(0, held)}, {given}, of_results,
                          [&](const Values& own) {
                            return Values{reshape(own[0], fragment.parameters[0].type.shape)};
                          });
  }

  const Fragment& fragment;
  Shardings of_parameters;
  Shardings of_results;
  const std::vector<Shardings>& of_kernels;
  // For each device.
  const hlo::Shape& partitions;
};

}  // namespace

Program partitioned(const Program& program, const Propagation& found) {
  const Flow flow(program);
  const Shardings& shardings = found.of_arrays;
  Program made = program;
  made.devices = found.devices;
  for (const Sharding* each : shardings) made.shardings.push_back(each->renumbered(found.devices));
  const hlo::Shape partitions = hlo::inverse(found.devices);
  for (size_t i = 0; i < made.inputs.size(); ++i)
    made.inputs[i] = shardings[i]->held(made.inputs[i]);
  std::unordered_map<Key, FragmentPtr, KeyHash> known;
  for (size_t call = 0; call < program.calls.size(); ++call) {
    Site site{.fragment = *program.calls[call],
              .of_results = {shardings.begin() + flow.first_result[call],
                             shardings.begin() + flow.first_result[call + 1]},
              .of_kernels = found.of_kernels[call],
              .partitions = partitions};
    for (auto operand = flow.operands(call).begin(); const auto& each : site.fragment.parameters) {
      const bool is_array = each.kind == Parameter::Kind::kArray;
      site.of_parameters.push_back(is_array ? shardings[*operand++] : Sharding::whole());
    }
    FragmentPtr& divided = known[site.key()];
    made.calls[call] = divided = divided ? divided : site.divided();
  }
  made.new_output_bytes = 0;
  const Flow held(made);
  for (auto& [array, donor] : made.outputs) {
    if (donor >= 0 && shardings[donor] != shardings[array]) donor = -1;
    if (donor < 0) made.new_output_bytes += held.bytes[array];
  }
  return made;
}

}  // namespace instep::graph
