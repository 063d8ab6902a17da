#include "instep/runtime/rehearsal.h"

#include <algorithm>
#include <ranges>

#include "instep/advice/advisor.h"
#include "instep/bindings/bindings.h"
#include "instep/device/device.h"

namespace instep::bindings {
namespace {

namespace py = pybind11;

void rehearse(int chips, std::vector<int> cast, std::string cpu_plugin) {
  TORCH_CHECK_VALUE(std::ranges::all_of(cast, [&](int each) { return each >= 0 && each < chips; }),
                    "A rehearsal for ", chips, " chips has no replicas [", instep::join(cast),
                    "].");
  auto engine =
      std::make_shared<runtime::Rehearsal>(runtime::Platform{.plugin_path = std::move(cpu_plugin)});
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

// Its inputs and the outputs that take over none, before any padding.
int64_t least_bytes(const graph::Program& program) {
  std::vector<hlo::Type> arrays = program.inputs;
  int64_t bytes = 0;
  for (const hlo::Type& type : arrays) bytes += type.bytes();
  for (const graph::FragmentPtr& call : program.calls)
    arrays.insert(arrays.end(), call->results.begin(), call->results.end());
  for (const auto& [array, donor] : program.outputs) bytes += donor < 0 ? arrays[array].bytes() : 0;
  return bytes;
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
  return py::dict("text"_a = target::tpu().print(program, /*with_lines=*/true),
                  "is_joint"_a = program.is_joint, "runs"_a = record.runs,
                  "line"_a = *program.line_near(program.calls.size() - 1),
                  "least_bytes"_a = least_bytes(program), "other_bytes"_a = record.other_bytes,
                  "collectives"_a = collectives);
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
  module.def("rehearsal", torch::wrap_pybind_function(describe_rehearsal));
}

}  // namespace instep::bindings
