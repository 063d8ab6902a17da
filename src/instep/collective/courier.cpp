#include "instep/collective/courier.h"

#include <ATen/ops/zeros.h>

#include "instep/collective/run.h"
#include "instep/lower/dtype.h"

namespace instep::collective {
namespace {

using Wish = transport::Matchmaker::Wish;

std::vector<Wish> wishes_of(const std::vector<hlo::Type>& types, std::span<const int64_t> route) {
  std::vector<Wish> wishes;
  for (size_t i = 0; i < types.size(); ++i) {
    wishes.push_back({static_cast<int>(route[2 * i]),
                      {types[i].dtype, hlo::element_count(types[i].shape), route[2 * i + 1]}});
  }
  return wishes;
}

// The stream's tasks share it, since after Ctrl-C one outlives its caller.
struct Negotiation {
  Collective exchange;
  std::string description;
  transport::Matchmaker matchmaker;
  transport::Matchmaker::Match match;

  transport::Call call() const {
    return {.kind = Kind::kExchange,
            .members = exchange.group,
            .description = description,
            .line = exchange.line};
  }
};

}  // namespace

std::vector<Wish> Courier::unmet(const std::vector<Wish>& receives) {
  std::map<int, size_t> asked;
  std::vector<Wish> wishes;
  for (const Wish& wish : receives) {
    if (++asked[wish.peer] > arrived_[wish.peer].size()) wishes.push_back(wish);
  }
  return wishes;
}

at::Tensor Courier::carry(const Collective& exchange, const at::Tensor& flat, int64_t source,
                          int64_t target) const {
  return run_in_step({.name = "send and recv",
                      .kind = Kind::kFetch,
                      .group = {source, target},
                      .route = {-1, 0},
                      .line = exchange.line},
                     {flat}, replica_, /*stands_apart=*/true)[0];
}

Tensors Courier::exchange(const Collective& collective, const Tensors& sent) {
  std::vector<hlo::Type> types;
  for (const at::Tensor& x : sent) types.push_back(lower::type_of(x));
  const std::span route(collective.route);
  const std::vector<Wish> sends = wishes_of(types, route);
  const std::vector<Wish> receives = wishes_of(collective.received, route.subspan(2 * sent.size()));
  const auto talks = std::make_shared<Negotiation>(collective, collective.describe(types));
  const int own = replica_.ordinal();
  transport::Peers& peers = replica_.peers();
  runtime::Executor& executor = replica_.device().executor();

  // Team mates may be offered their arrays at other times, and must still cut their steps alike.
  executor.record().launch();
  for (size_t next = 0; next < sends.size() || !unmet(receives).empty();) {
    const auto send = next < sends.size() ? std::optional(sends[next]) : std::nullopt;
    if (send && send->peer == own) {
      arrived_[own].push_back({.flat = sent[next++], .label = send->label});
      continue;
    }
    std::vector<Wish> wanted = unmet(receives);
    std::erase_if(wanted, [&](const Wish& wish) { return wish.peer == own; });
    if (!send && wanted.empty()) peers.raise(transport::unmatched_by_self(talks->call(), own));
    executor.run_in_order(
        [talks, &peers, send, wanted] {
          talks->match = talks->matchmaker.next(peers, talks->call(), send, wanted);
        },
        runtime::Stream::Stage::kStarted);
    const auto& [wish, offer] = talks->match;
    if (!offer) {
      carry(collective, sent[next++].reshape({-1}), own, wish.peer);
      continue;
    }
    const at::Tensor blank = at::zeros(
        {wish.label.count},
        at::dtype(lower::scalar_type_of(wish.label.dtype)).device(replica_.device().id()));
    arrived_[wish.peer].push_back({carry(collective, blank, wish.peer, own), wish.label, *offer});
  }

  Tensors received;
  for (const auto& [peer, label] : receives) {
    const Delivery delivery = std::move(arrived_[peer].front());
    arrived_[peer].pop_front();
    if (delivery.label != label && peer == own)
      peers.raise(transport::unmatched_by_self(talks->call(), own));
    if (delivery.label != label) delivery.offer.raise_for(talks->call(), peer, peers);
    received.push_back(delivery.flat);
  }
  if (!arrived_[own].empty()) peers.raise(transport::unmatched_by_self(talks->call(), own));
  return received;
}

}  // namespace instep::collective
