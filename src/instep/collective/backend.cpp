#include "instep/collective/backend.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/stack.h>

#include "instep/collective/messages.h"
#include "instep/collective/ops.h"
#include "instep/collective/run.h"

namespace instep::collective {
namespace {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;
using Lists = std::vector<Tensors>;

// A recorded collective is as good as done: whatever uses its result is ordered after it. Only
// sends and receives have something left to do.
class Work final : public c10d::Work {
 public:
  // It has made the messages that were posted since there were `first`.
  Work(Tensors results, Replica& replica, int64_t first)
      : results_(std::move(results)),
        replica_(replica),
        first_(first),
        end_(replica.posted().count()) {}

  bool isCompleted() override { return wait(kNoTimeout); }
  bool isSuccess() const override { return true; }
  bool wait(std::chrono::milliseconds /*timeout*/) override {
    replica_.posted().run_for(first_, end_);
    return true;
  }
  Tensors result() override { return results_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    wait(kNoTimeout);
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(results_);
    return future;
  }

 private:
  Tensors results_;
  Replica& replica_;
  int64_t first_;
  int64_t end_;
};

Reduce reduce_of(const c10d::ReduceOp& op) {
  switch (op) {
    case c10d::ReduceOp::SUM:
    case c10d::ReduceOp::PREMUL_SUM:
      return Reduce::kSum;
    case c10d::ReduceOp::AVG:
      return Reduce::kMean;
    case c10d::ReduceOp::PRODUCT:
      return Reduce::kProduct;
    case c10d::ReduceOp::MIN:
      return Reduce::kMin;
    case c10d::ReduceOp::MAX:
      return Reduce::kMax;
    case c10d::ReduceOp::BAND:
      return Reduce::kAnd;
    case c10d::ReduceOp::BOR:
      return Reduce::kOr;
    case c10d::ReduceOp::BXOR:
      return Reduce::kXor;
    default:
      TORCH_CHECK_VALUE(false, "The xla backend does not know this ReduceOp.");
  }
}

// What this replica gives to a reduction.
Tensors terms_of(Tensors tensors, const c10d::ReduceOp& op) {
  const auto* premultiplied =
      op == c10d::ReduceOp::PREMUL_SUM
          ? dynamic_cast<const c10d::NCCLPreMulSumSupplement*>(op.supplement_.get())
          : nullptr;
  for (at::Tensor& x : tensors) {
    x = x.detach();
    if (!premultiplied) continue;
    x = premultiplied->tensor_factor.defined() ? x * premultiplied->tensor_factor.reshape({})
                                               : x * premultiplied->double_factor;
  }
  return tensors;
}

void check_fits(const at::Tensor& output, const at::Tensor& model, int64_t count,
                std::string_view call) {
  TORCH_CHECK_VALUE(output.numel() == count && output.dtype() == model.dtype() &&
                        output.device() == model.device(),
                    call, ": the output must hold ", count, " elements of ", model.dtype(), " on ",
                    model.device(), ", but it is ", output.dtype(), output.sizes(), " on ",
                    output.device(), ".");
}

class Backend final : public c10d::Backend {
 public:
  Backend(Group group, Replica& replica)
      : c10d::Backend(static_cast<int>(rank_in(group, replica)), static_cast<int>(group.size())),
        group_(std::move(group)),
        replica_(replica) {}

  // NOLINTNEXTLINE(readability-const-return-type): c10d's signature.
  const std::string getBackendName() const override { return "xla"; }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return 0; }
  void setTimeout(std::chrono::milliseconds /*timeout*/) override {}
  // Sends and receives wait for each other anyway.
  bool supportsCoalescing() const override { return true; }
  void startCoalescing() override { coalescing_from_ = replica_.posted().count(); }
  WorkPtr endCoalescing() override {
    return c10::make_intrusive<Work>(Tensors(), replica_, coalescing_from_);
  }

  WorkPtr barrier(const c10d::BarrierOptions& /*options*/) override {
    collective::barrier(group_);
    return done({});
  }

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return store(tensors, collective::broadcast(detached(tensors), options.rootRank, group_));
  }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return store(tensors, all_reduce(terms_of(tensors, options.reduceOp),
                                     reduce_of(options.reduceOp), group_));
  }

  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) override {
    return allreduce(tensors, options);
  }

  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    const Tensors results =
        all_reduce(terms_of(tensors, options.reduceOp), reduce_of(options.reduceOp), group_);
    return rank_ == options.rootRank ? store(tensors, results) : done(tensors);
  }

  WorkPtr allgather(Lists& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& /*options*/) override {
    Tensors all;
    for (size_t i = 0; i < inputs.size(); ++i) {
      check_one_each(outputs.at(i), "all_gather");
      all.insert(all.end(), outputs[i].begin(), outputs[i].end());
      if (!are_alike(outputs[i])) {
        trade("all_gather", Tensors(size_, inputs[i]), outputs[i]);
        continue;
      }
      check_fits(outputs[i][0], inputs[i], inputs[i].numel(), "all_gather");
      store(outputs[i], all_gather({inputs[i].detach().unsqueeze(0)}, 0, group_)[0].unbind());
    }
    return done(all);
  }

  WorkPtr allgather_coalesced(Lists& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& options) override {
    // These come by rank, and then by input.
    Lists by_input(inputs.size());
    for (const Tensors& of_rank : outputs) {
      for (size_t i = 0; i < inputs.size(); ++i) by_input[i].push_back(of_rank.at(i));
    }
    return allgather(by_input, inputs, options);
  }

  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& /*options*/) override {
    for (size_t i = 0; i < inputs.size(); ++i) {
      check_fits(outputs.at(i), inputs[i], inputs[i].numel() * size_, "all_gather_into_tensor");
    }
    return store(outputs, all_gather(detached(inputs), 0, group_));
  }

  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override {
    Tensors outputs{output};
    Tensors inputs{input};
    return allgather_into_tensor_coalesced(outputs, inputs, options);
  }

  WorkPtr reduce_scatter(Tensors& outputs, Lists& inputs,
                         const c10d::ReduceScatterOptions& options) override {
    for (size_t i = 0; i < outputs.size(); ++i) {
      const Tensors parts = terms_of(inputs.at(i), options.reduceOp);
      check_one_each(parts, "reduce_scatter");
      check_fits(outputs[i], parts[rank_], parts[rank_].numel(), "reduce_scatter");
      const Reduce op = reduce_of(options.reduceOp);
      store({outputs[i]},
            {are_alike(parts) ? collective::reduce_scatter({at::stack(parts)}, 0, op, group_)[0]
                              : all_reduce(parts, op, group_)[rank_]});
    }
    return done(outputs);
  }

  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override {
    for (size_t i = 0; i < inputs.size(); ++i) {
      check_fits(outputs.at(i), inputs[i], inputs[i].numel() / size_, "reduce_scatter_tensor");
    }
    return store(outputs, collective::reduce_scatter(terms_of(inputs, options.reduceOp), 0,
                                                     reduce_of(options.reduceOp), group_));
  }

  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    Tensors outputs{output};
    Tensors inputs{input};
    return reduce_scatter_tensor_coalesced(outputs, inputs, options);
  }

  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_sizes,
                        std::vector<int64_t>& input_sizes,
                        const c10d::AllToAllOptions& /*options*/) override {
    if (output_sizes.empty() && input_sizes.empty()) {
      check_fits(output, input, input.numel(), "all_to_all_single");
      return store({output}, all_to_all({input.detach()}, 0, 0, group_));
    }
    const auto split = [&](const at::Tensor& x, const std::vector<int64_t>& sizes) {
      return x.detach().split_with_sizes(sizes.empty() ? std::vector(size_, x.size(0) / size_)
                                                       : sizes);
    };
    trade("all_to_all_single", split(input, input_sizes), split(output, output_sizes));
    return done({output});
  }

  WorkPtr alltoall(Tensors& outputs, Tensors& inputs,
                   const c10d::AllToAllOptions& /*options*/) override {
    trade("all_to_all", inputs, outputs);
    return done(outputs);
  }

  WorkPtr gather(Lists& outputs, Tensors& inputs, const c10d::GatherOptions& options) override {
    agree(text("gather to rank ", options.rootRank), inputs.at(0));
    Messages messages("gather");
    messages.send(inputs.at(0), group_.at(options.rootRank), kCollectiveTag);
    const Tensors received = rank_ == options.rootRank ? outputs.at(0) : Tensors();
    if (rank_ == options.rootRank) receive_from_each(messages, received);
    messages.run();
    return done(received);
  }

  WorkPtr scatter(Tensors& outputs, Lists& inputs, const c10d::ScatterOptions& options) override {
    agree(text("scatter from rank ", options.rootRank), outputs.at(0));
    Messages messages("scatter");
    if (rank_ == options.rootRank) send_to_each(messages, inputs.at(0));
    messages.receive(outputs.at(0), group_.at(options.rootRank), kCollectiveTag);
    messages.run();
    return done(outputs);
  }

  WorkPtr send(Tensors& tensors, int target, int tag) override {
    for (const at::Tensor& x : tensors) replica_.posted().send(x, group_.at(target), tag);
    return done(tensors);
  }

  WorkPtr recv(Tensors& tensors, int source, int tag) override {
    const int64_t first = replica_.posted().count();
    for (const at::Tensor& x : tensors) replica_.posted().receive(x, group_.at(source), tag);
    return c10::make_intrusive<Work>(tensors, replica_, first);
  }

  WorkPtr recvAnysource(Tensors& /*tensors*/, int /*tag*/) override {
    TORCH_CHECK_VALUE(false, "recv: a compiled program must know who sends. Pass src=.");
  }

 private:
  // Keeps a collective's messages from matching a user's send.
  static constexpr int64_t kCollectiveTag = -1;

  static Tensors detached(Tensors tensors) {
    for (at::Tensor& x : tensors) x = x.detach();
    return tensors;
  }

  static bool are_alike(const Tensors& tensors) {
    return std::ranges::all_of(
        tensors, [&](const at::Tensor& x) { return x.sizes() == tensors[0].sizes(); });
  }

  void check_one_each(const Tensors& list, std::string_view call) const {
    TORCH_CHECK_VALUE(std::ssize(list) == size_, call,
                      ": the list must hold a tensor for each of the ", size_, " ranks, not ",
                      list.size(), ".");
  }

  void send_to_each(Messages& messages, const Tensors& tensors) const {
    check_one_each(tensors, messages.name());
    for (int rank = 0; rank < size_; ++rank)
      messages.send(tensors[rank], group_[rank], kCollectiveTag);
  }

  void receive_from_each(Messages& messages, const Tensors& tensors) const {
    check_one_each(tensors, messages.name());
    for (int rank = 0; rank < size_; ++rank)
      messages.receive(tensors[rank], group_[rank], kCollectiveTag);
  }

  // Messages are compared pair by pair, which would miss a difference in the call, root or group.
  void agree(std::string call, const at::Tensor& like) const {
    run({.name = std::move(call), .kind = Kind::kAllGather, .group = group_},
        {like.detach().new_empty(
            {0}, at::device(replica_.is_in_lockstep() ? at::kCPU : like.device()))});
  }

  // An all-to-all whose parts may differ in size.
  void trade(std::string name, const Tensors& sent, const Tensors& received) const {
    agree(name, sent.at(0));
    Messages messages(std::move(name));
    send_to_each(messages, sent);
    receive_from_each(messages, received);
    messages.run();
  }

  WorkPtr done(Tensors results) {
    return c10::make_intrusive<Work>(std::move(results), replica_, replica_.posted().count());
  }

  WorkPtr store(const Tensors& outputs, const Tensors& results) {
    for (size_t i = 0; i < outputs.size(); ++i) overwrite(outputs[i], results[i]);
    return done(outputs);
  }

  Group group_;
  Replica& replica_;
  int64_t coalescing_from_ = 0;
};

}  // namespace

c10::intrusive_ptr<c10d::Backend> make_backend(const Group& group) {
  Replica& replica = Replica::current();
  return c10::make_intrusive<Backend>(resolve(group, replica, "new_group"), replica);
}

}  // namespace instep::collective
