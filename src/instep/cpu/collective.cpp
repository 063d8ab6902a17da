// Where a program meets its peers. collective/lowering.cpp emits these calls.

#include "instep/collective/quorum.h"
#include "instep/cpu/handler.h"
#include "instep/graph/checks.h"
#include "instep/transport/algorithms.h"

namespace instep::cpu {
namespace {

transport::Buffer buffer_of(const Buffer& buffer) {
  return {buffer.dtype, static_cast<std::byte*>(buffer.data), buffer.count()};
}

// The operands are a token, the replica and the line, and the inputs. The results are a token and
// the outputs.
void collective(const Invocation& call) {
  const auto* site = static_cast<const int64_t*>(call.operand(1).data);
  c10::SmallVector<transport::Buffer, 4> inputs;
  c10::SmallVector<transport::Buffer, 4> outputs;
  for (size_t i = 2; i < call.operand_count(); ++i) inputs.push_back(buffer_of(call.operand(i)));
  for (size_t i = 1; i < call.result_count(); ++i) outputs.push_back(buffer_of(call.result(i)));
  const auto& replica = collective::Replica::at(static_cast<c10::DeviceIndex>(site[0]));
  const auto kind = static_cast<transport::Kind>(call.attribute<int64_t>("kind"));
  const auto description = call.attribute<std::string_view>("description");
  const runtime::Timeline::Span span = replica.device().executor().time_collective(description);
  transport::run(replica.peers(),
                 {.kind = kind,
                  .op = static_cast<transport::Reduce>(call.attribute<int64_t>("op")),
                  .members = call.array("members"),
                  .route = call.array("route"),
                  .description = description,
                  .line = reinterpret_cast<Line>(site[1]),  // NOLINT(performance-no-int-to-ptr)
                  .inputs = inputs,
                  .outputs = outputs});
  // In a program, a barrier is the way into a native collective.
  if (kind == transport::Kind::kBarrier) collective::await_quorum(replica, call.array("members"));
}

// Does nothing, but its token is ready only once its operands are.
void after(const Invocation& /*call*/) {}

// The operands are a token and some verdicts. graph/printer.cpp emits this call.
void guard(const Invocation& call) {
  const Buffer& verdicts = call.operand(1);
  auto failed = graph::FailedCheck::first_among(
      {static_cast<const int64_t*>(verdicts.data), static_cast<size_t>(verdicts.count())});
  if (!failed) return;
  failed->number += call.attribute<int64_t>("first");
  throw std::runtime_error(failed->words());
}

INSTEP_CPU_HANDLER("guard", guard);
INSTEP_CPU_HANDLER("collective", collective);
INSTEP_CPU_HANDLER("after", after);

}  // namespace
}  // namespace instep::cpu
