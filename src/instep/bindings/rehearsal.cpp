#include "instep/runtime/rehearsal.h"

#include <algorithm>
#include <numeric>
#include <ranges>

#include "instep/advice/advisor.h"
#include "instep/advice/partitioning.h"
#include "instep/advice/work.h"
#include "instep/bindings/bindings.h"
#include "instep/device/device.h"
#include "instep/graph/flow.h"

namespace instep::bindings {
namespace {

namespace py = pybind11;

void rehearse(int chips, std::vector<int> cast, std::string cpu_plugin, const std::string& platform,
              int capability) {
  TORCH_CHECK_VALUE(std::ranges::all_of(cast, [&](int each) { return each >= 0 && each < chips; }),
                    "A rehearsal for ", chips, " chips has no replicas [", instep::join(cast),
                    "].");
  auto engine = std::make_shared<runtime::Rehearsal>(
      target::of_accelerator(platform).for_job(chips, capability),
      runtime::Platform{.plugin_path = std::move(cpu_plugin)});
  device::Device::adopt(engine);
  runtime::Rehearsal::current() = std::move(engine);
  rehearsal_cast() = std::move(cast);
}

// The larger of what a replica gives to it and gets from it.
int64_t bytes_moved(const graph::Fragment& meeting) {
  int64_t given = 0;
  int64_t gotten = 0;
  for (const auto& [kind, type] : meeting.parameters) {
    if (kind == graph::Parameter::Kind::kArray) given += type.bytes();
  }
  for (const hlo::Type& type : meeting.results) gotten += type.bytes();
  return std::max(given, gotten);
}

int64_t input_bytes(const graph::Program& program) {
  const graph::Flow flow(program);
  return std::reduce(flow.bytes.begin(), flow.bytes.begin() + std::ssize(program.inputs));
}

// What a real run would compile, as findings.Piece has it.
py::list describe_pieces(const graph::Program& program, const target::Target& target) {
  py::list pieces;
  int64_t held = 0;
  const auto add = [&](const graph::Program& piece) {
    std::vector<std::string> places;
    for (size_t i = 0; target.is_partitioned() && i <= piece.calls.size(); ++i)
      places.push_back(advice::place_of(piece, i));
    pieces.append(py::make_tuple(target.print(piece, /*with_lines=*/true), piece.party().size(),
                                 held, places));
  };
  const std::vector<size_t> cuts = target.cuts(program);
  if (cuts.empty()) {
    add(program);
    return pieces;
  }
  for (const graph::Piece& piece : graph::split(program, cuts)) {
    add(*piece.program);
    held += piece.program->new_output_bytes - piece.freed_bytes;
  }
  return pieces;
}

py::dict describe_record(const runtime::Rehearsal::Record& record) {
  using py::literals::operator""_a;
  const graph::Program& program = *record.program;
  py::list collectives;
  for (size_t i = 0; i < program.calls.size(); ++i) {
    const graph::Fragment& call = *program.calls[i];
    if (!call.meeting) continue;
    collectives.append(py::make_tuple(call.meeting->kind, call.meeting->group_size,
                                      bytes_moved(call), *program.lines[i]));
  }
  const advice::Work work(program);
  const auto [fastest, high, highest] = work.float_flops;
  return py::dict(
      "digest"_a = program.digest(),
      "pieces"_a = describe_pieces(program, runtime::Rehearsal::current()->target()),
      "runs"_a = record.runs, "line"_a = *program.line_near(program.calls.size() - 1),
      "input_bytes"_a = input_bytes(program), "new_output_bytes"_a = program.new_output_bytes,
      "other_bytes"_a = record.other_bytes,
      "flops"_a = py::dict("narrow"_a = work.narrow_flops, "medium"_a = fastest, "high"_a = high,
                           "highest"_a = highest, "double"_a = work.double_flops),
      "traffic_bytes"_a = work.traffic_bytes, "collectives"_a = collectives,
      "whole_arrays"_a = describe_whole_arrays(program, runtime::Rehearsal::current()->target()));
}

py::dict describe_rehearsal() {
  using py::literals::operator""_a;
  TORCH_CHECK(runtime::Rehearsal::current(), "This process is not rehearsing.");
  advice::Advisor& advisor = device::Device::at(0).executor().advisor();
  py::list programs;
  for (const auto& record : runtime::Rehearsal::current()->programs())
    programs.append(describe_record(record));
  return py::dict(
      "programs"_a = programs, "reads"_a = runtime::Rehearsal::current()->placeholder_reads(),
      "recompilations"_a = advisor.recompilations(), "differences"_a = advisor.differences());
}

}  // namespace

std::vector<int>& rehearsal_cast() {
  static auto* cast = new std::vector<int>;
  return *cast;
}

void bind_rehearsal(py::module_& module) {
  module.def("rehearse", torch::wrap_pybind_function(rehearse));
  module.def("rehearse_spmd", torch::wrap_pybind_function([](int devices) {
               runtime::Rehearsal::current()->play_spmd(devices);
               rehearsal_cast() = {0};
             }));
  module.def("rehearsal", torch::wrap_pybind_function(describe_rehearsal));
}

}  // namespace instep::bindings
