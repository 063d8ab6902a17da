#include "instep/collective/lowering.h"

#include <torch/csrc/jit/frontend/function_schema_parser.h>

#include "instep/collective/native.h"
#include "instep/device/op.h"
#include "instep/hlo/custom_call.h"
#include "instep/lower/arrays.h"

namespace instep::collective {
namespace {

using namespace lower;

// Emits the calls into the transport, each after the one before.
class Transport {
 public:
  // The replica and the line are inputs, so that all replicas and call sites share one program.
  Transport(const Collective& collective, const Values& inputs, const Number& replica,
            const Number& line)
      : collective_(collective),
        description_(collective.describe(types_of(inputs))),
        site_(concatenate(
            {reshape(replica.to(DType::kI64), {1}), reshape(line.to(DType::kI64), {1})}, 0)) {}

  Values call(Kind kind, const Values& inputs, const std::vector<Type>& outputs,
              bool in_place) const {
    CustomCall call{.target = "instep.collective",
                    .operands = {context().token(), site_},
                    .results = {kTokenType},
                    .attributes = {{"kind", static_cast<int64_t>(kind)},
                                   {"op", static_cast<int64_t>(collective_.op)},
                                   {"members", collective_.group},
                                   {"route", collective_.route},
                                   {"description", description_}},
                    .has_side_effect = true};
    call.operands.insert(call.operands.end(), inputs.begin(), inputs.end());
    call.results.insert(call.results.end(), outputs.begin(), outputs.end());
    for (int i = 0; in_place && i < std::ssize(outputs); ++i) call.in_place[i + 1] = i + 2;
    Values results = call.emit(context());
    context().set_token(results[0]);
    results.erase(results.begin());
    return results;
  }

 private:
  const Collective& collective_;
  std::string description_;
  Value site_;
};

Values through_transport(const Collective& collective, const Transport& transport,
                         const Values& inputs) {
  if (collective.kind == Kind::kExchange)
    return transport.call(collective.kind, inputs, collective.received, false);
  Values sent;
  std::vector<Type> arrived;
  for (Value x : inputs) {
    arrived.push_back(collective.arrived_type(x.type()));
    if (collective.splits()) {
      Shape shape = x.shape();
      shape[collective.split_dim] /= std::ssize(collective.group);
      shape.insert(shape.begin() + collective.split_dim, std::ssize(collective.group));
      x = move_dim(reshape(x, shape), collective.split_dim, 0);
    }
    sent.push_back(x);
  }
  Values results = transport.call(collective.kind, sent, arrived, types_of(sent) == arrived);
  for (size_t i = 0; collective.joins() && i < results.size(); ++i) {
    results[i] = reshape(move_dim(results[i], 0, collective.join_dim),
                         collective.output_type(inputs[i].type()).shape);
  }
  return results;
}

// XLA's CPU runtime aborts the process if a peer is late or differs, and reorders collectives that
// do not depend on each other. So each native op waits for a barrier in which the calls are
// compared, and the next barrier waits for the op.
Values between_barriers(const Collective& collective, const Transport& transport,
                        const Values& inputs, Value rank, const DeviceGroups& groups) {
  Values results;
  for (const Value input : inputs) {
    const Value admitted = transport.call(Kind::kBarrier, {input}, {input.type()}, true)[0];
    const Value result =
        results.emplace_back(native_collective(collective, admitted, rank, groups));
    const CustomCall after{.target = "instep.after",
                           .operands = {context().token(), result},
                           .results = {kTokenType},
                           .has_side_effect = true};
    context().set_token(after.emit(context())[0]);
  }
  return results;
}

// A native op takes one array, and sharded state counts on a whole gather waiting for its first.
// Otherwise XLA merges the gathers of both passes, and holds the whole model. It would drop a
// barrier's unused operand, so the others depend on a test that it cannot see is false.
Values after_the_first(Values inputs, Value rank) {
  if (inputs.size() < 2 || inputs[0].count() != 1) return inputs;
  const Value never = is_nan(reshape(inputs[0], {})) & (rank < 0);
  for (Value& x : std::span(inputs).subspan(1)) x = select(never, zeros(x.dtype(), x.shape()), x);
  return inputs;
}

// `devices` is the number that XLA can reach, or zero if the transport must carry it.
Values lower_collective(const Values& inputs, const std::string& name,
                        const std::vector<int64_t>& encoded, int64_t devices, const Number& rank,
                        const Number& replica, const Number& line) {
  Collective collective = Collective::decode(encoded);
  collective.name = name;
  const bool is_in_lockstep = !collective.party.empty();
  if (is_in_lockstep) context().meet(collective.meeting(types_of(inputs)));
  const auto groups = devices > 0 ? native_groups(collective, devices) : std::nullopt;
  if (groups && is_in_lockstep) {
    Values results;
    const Value own = rank.to(DType::kI32);
    const bool gathers = collective.kind == Kind::kAllGather;
    for (const Value input : gathers ? after_the_first(inputs, own) : inputs) {
      results.push_back(native_collective(collective, input, own, *groups));
    }
    return results;
  }
  const Transport transport(collective, inputs, replica, line);
  return groups ? between_barriers(collective, transport, inputs, rank.to(DType::kI32), *groups)
                : through_transport(collective, transport, inputs);
}

Values lower_staging(const Values& inputs) {
  context().keep_on_device();
  return inputs;
}

Tensors record_op(device::Op& op, const c10::FunctionSchema& schema, torch::jit::Stack stack,
                  Line line) {
  TORCH_INTERNAL_ASSERT(op.record(schema, stack, line) == device::Op::Result::kRecorded);
  return stack[0].toTensorVector();
}

// Copies that are whole arrays of their own, so that a meeting's fragment does not depend on how
// each replica's inputs lie in their storages. XLA drops the copying.
Tensors staged(const Tensors& inputs, Line line) {
  static const auto* schema = new c10::FunctionSchema(
      torch::jit::parseSchema("instep::collective_inputs(Tensor[] inputs) -> Tensor[]"));
  static auto* op = new device::Op(lowering_of(lower_staging));
  return record_op(*op, *schema, {inputs}, line);
}

}  // namespace

Tensors record(const Collective& collective, const Tensors& inputs, const Replica& replica,
               bool stands_apart) {
  static const auto* schema = new c10::FunctionSchema(torch::jit::parseSchema(
      "instep::collective(Tensor[] inputs, str name, int[] encoded, int devices, "
      "int rank, int replica, int line, Device device) -> Tensor[]"));
  static auto* op = new device::Op(lowering_of(lower_collective));
  device::Device& device = replica.device();
  TORCH_CHECK(!device.target().is_partitioned(), collective.name,
              " takes no device tensors in SPMD mode, where each stands for the whole on all "
              "hosts. To combine what the hosts have, pass CPU tensors.");
  const bool is_native = replica.shares_client() || !device.target().calls_transport;
  const bool is_in_lockstep = !collective.party.empty();
  stands_apart |= is_in_lockstep && collective.party != replica.team();
  const Tensors operands = is_in_lockstep ? staged(inputs, collective.line) : inputs;
  if (stands_apart) device.executor().record().launch();
  Tensors results =
      record_op(*op, *schema,
                {operands, collective.name, collective.encode(), is_native ? replica.size() : 0,
                 rank_in(collective.group, replica), static_cast<int64_t>(replica.index()),
                 reinterpret_cast<int64_t>(collective.line), device.id()},
                collective.line);
  if (stands_apart) {
    device.executor().record().launch();
    device.executor().pace();
  }
  return results;
}

}  // namespace instep::collective
