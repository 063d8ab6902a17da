#include "instep/collective/run.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/view_as_complex.h>
#include <ATen/ops/view_as_real.h>
#include <c10/core/GradMode.h>

#include "instep/collective/courier.h"
#include "instep/collective/lowering.h"
#include "instep/collective/messages.h"
#include "instep/collective/rehearsed.h"
#include "instep/collective/tiling.h"
#include "instep/lower/dtype.h"
#include "instep/transport/algorithms.h"

namespace instep::collective {
namespace {

std::vector<transport::Buffer> buffers_of(const Tensors& tensors) {
  std::vector<transport::Buffer> buffers;
  for (const at::Tensor& x : tensors) {
    buffers.push_back(
        {lower::dtype_of(x.scalar_type()), static_cast<std::byte*>(x.data_ptr()), x.numel()});
  }
  return buffers;
}

at::Tensor empty_on_cpu(const hlo::Type& type) {
  return at::empty(type.shape, lower::scalar_type_of(type.dtype));
}

Tensors run_on_host(const Collective& collective, const Tensors& inputs, const Replica& replica,
                    bool is_on_stream = false) {
  std::vector<hlo::Type> types;
  Tensors sent;
  Tensors arrived;
  for (const hlo::Type& type : collective.received) arrived.push_back(empty_on_cpu(type));
  for (at::Tensor x : inputs) {
    types.push_back(lower::type_of(x));
    if (collective.kind != Kind::kExchange)
      arrived.push_back(empty_on_cpu(collective.arrived_type(types.back())));
    if (collective.splits()) {
      const int64_t size = std::ssize(collective.group);
      x = x.unflatten(collective.split_dim, {size, x.size(collective.split_dim) / size})
              .movedim(collective.split_dim, 0);
    }
    sent.push_back(x.contiguous());
  }
  // It owns what it uses: after Ctrl-C it outlives this call.
  const auto task = [=, &peers = replica.peers(), description = collective.describe(types)] {
    transport::run(peers, {.kind = collective.kind,
                           .op = collective.op,
                           .members = collective.group,
                           .route = collective.route,
                           .description = description,
                           .line = collective.line,
                           .inputs = buffers_of(sent),
                           .outputs = buffers_of(arrived)});
  };
  using Stage = runtime::Stream::Stage;
  const Stage earlier = collective.kind == Kind::kBarrier ? Stage::kDone : Stage::kStarted;
  is_on_stream ? task() : replica.device().executor().run_in_order(task, earlier);
  for (size_t i = 0; collective.joins() && i < arrived.size(); ++i) {
    arrived[i] =
        arrived[i].movedim(0, collective.join_dim).reshape(collective.output_type(types[i]).shape);
  }
  return arrived;
}

// A group of one needs nobody.
Tensors run_alone(const Collective& collective, const Tensors& inputs) {
  Tensors outputs;
  for (const at::Tensor& x : inputs) {
    outputs.push_back(x.clone(at::MemoryFormat::Contiguous));
    if (collective.joins() && x.dim() == 0) outputs.back().unsqueeze_(0);
    if (collective.kind == Kind::kFetch && collective.route[0] < 0) outputs.back().zero_();
  }
  return outputs;
}

void check_reduction(const Collective& collective, const at::Tensor& x) {
  const bool is_whole = c10::isIntegralType(x.scalar_type(), /*includeBool=*/true);
  const Reduce op = collective.op;
  const auto refuse_unless = [&](bool is_defined, std::string_view cure) {
    TORCH_CHECK_TYPE(is_defined, collective.name, ": op \"", name_of(op), "\" is not defined for ",
                     c10::getDtypeNames(x.scalar_type()).first, ". ", cure);
  };
  refuse_unless(op != Reduce::kMean || !is_whole, "Convert to a float first, or use \"sum\".");
  refuse_unless(op < Reduce::kAnd || is_whole, "It takes bools and integers.");
  refuse_unless(!x.is_complex() || op <= Reduce::kMean, R"(Use "sum" or "mean".)");
  refuse_unless(x.is_complex() || lower::find_dtype(x.scalar_type()),
                "Convert to a wider float first.");
}

at::Tensor as_dtype(const at::Tensor& plain, at::ScalarType dtype) {
  if (plain.scalar_type() == dtype) return plain;
  return c10::isComplexType(dtype) ? at::view_as_complex(plain) : plain.view(dtype);
}

}  // namespace

Tensors run_in_step(Collective collective, const Tensors& inputs, const Replica& replica,
                    bool stands_apart) {
  if (replica.is_in_lockstep()) {
    collective.party = party_for(collective.group, stands_apart ? Group() : replica.team());
    teach_rehearsal(collective, inputs, [&replica](const Collective& call, const Tensors& known) {
      return run_on_host(call, known, replica, /*is_on_stream=*/true);
    });
  }
  return record(collective, inputs, replica, stands_apart);
}

at::Tensor as_plain(const at::Tensor& x) {
  at::Tensor resolved = x.resolve_conj().resolve_neg();
  if (lower::find_dtype(x.scalar_type())) return resolved;
  return x.is_complex() ? at::view_as_real(resolved) : resolved.view(at::kByte);
}

Tensors run(Collective collective, const Tensors& inputs, std::optional<c10::Device> device) {
  const c10::NoGradGuard no_grad;
  if (!inputs.empty()) device = inputs[0].device();
  const bool is_on_device = device && device->is_xla();
  Replica& replica = is_on_device ? Replica::at(device->index()) : Replica::current();
  Tensors plain;
  for (const at::Tensor& x : inputs) {
    TORCH_CHECK_VALUE(
        x.device() == device && (x.is_xla() || x.is_cpu()) && x.layout() == at::kStrided,
        collective.name,
        " takes dense tensors that are all on instep.device() or all on the CPU, but got ",
        x.toString(), " on ", x.device(), ".");
    if (collective.reduces()) check_reduction(collective, x);
    plain.push_back(
        as_plain(x.is_complex() && x.dim() == 0 && collective.joins() ? x.unsqueeze(0) : x));
  }
  if (collective.group.size() == 1 &&
      (collective.kind != Kind::kExchange || !replica.has_peers())) {
    return run_alone(collective, inputs);
  }
  if (collective.kind != Kind::kExchange) replica.posted().run_for(collective.group);
  if (!collective.line) collective.line = host().user_line();
  if (is_on_device && collective.kind == Kind::kExchange && replica.is_in_lockstep())
    return replica.courier().exchange(collective, plain);
  Tensors outputs = is_on_device ? run_in_step(collective, plain, replica)
                                 : run_on_host(collective, plain, replica);
  for (size_t i = 0; collective.kind != Kind::kExchange && i < outputs.size(); ++i) {
    outputs[i] = as_dtype(outputs[i], inputs[i].scalar_type());
  }
  return outputs;
}

void barrier(const Group& group) {
  run({.name = "barrier", .group = resolve(group, Replica::current(), "barrier")}, {});
}

}  // namespace instep::collective
