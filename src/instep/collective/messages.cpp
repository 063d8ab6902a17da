#include "instep/collective/messages.h"

#include <algorithm>
#include <map>

#include <ATen/core/LegacyTypeDispatch.h>

#include "instep/collective/run.h"
#include "instep/lower/dtype.h"

namespace instep::collective {

void Messages::post(const at::Tensor& tensor, int64_t peer, int64_t tag, bool is_send) {
  pending_.push_back({tensor, peer, tag, is_send, count_++, host().user_line()});
}

void Messages::send(const at::Tensor& tensor, int64_t ordinal, int64_t tag) {
  post(as_plain(tensor.detach()).clone(), ordinal, tag, /*is_send=*/true);
}

void Messages::receive(const at::Tensor& tensor, int64_t ordinal, int64_t tag) {
  post(as_plain(tensor.detach()), ordinal, tag, /*is_send=*/false);
}

void Messages::run() {
  for (const Message& each : pending_) {
    const c10::Device first = pending_[0].tensor.device();
    TORCH_CHECK_VALUE(each.tensor.device() == first, name_, ": the tensors are on both ", first,
                      " and ", each.tensor.device(), ". Put them all on one device.");
  }
  run_if([](const Message&) { return true; });
}

void Messages::run_for(int64_t first, int64_t end) {
  std::map<int64_t, int64_t> ends;
  for (const Message& each : pending_) {
    if (!each.is_send && each.number >= first && each.number < end)
      ends[each.peer] = each.number + 1;
  }
  run_if([&](const Message& each) { return each.number < ends[each.peer]; });
}

void Messages::run_for(const Group& senders) {
  run_if([&](const Message& each) { return std::ranges::count(senders, each.peer) > 0; });
}

void Messages::run_if(const std::function<bool(const Message&)>& is_needed) {
  std::vector<Message> due;
  for (Message& each : std::exchange(pending_, {})) {
    const bool is_due =
        each.is_send || each.peer == Replica::of(each.tensor).ordinal() || is_needed(each);
    (is_due ? due : pending_).push_back(std::move(each));
  }
  // One exchange has one device. Across them, sends go first, as they never wait for a receive.
  std::ranges::stable_partition(due, &Message::is_send);
  for (auto first = due.begin(); first != due.end();) {
    const auto end = std::find_if(first, due.end(), [&](const Message& each) {
      return each.tensor.device() != first->tensor.device();
    });
    exchange({std::exchange(first, end), end});
  }
}

void Messages::exchange(std::span<const Message> messages) const {
  Collective collective{.name = name_,
                        .kind = Kind::kExchange,
                        .group = hlo::dim_range(0, Replica::of(messages[0].tensor).size()),
                        .line = messages[0].line};
  Tensors sent;
  Tensors destinations;
  for (const Message& each : messages) {
    collective.route.insert(collective.route.end(), {each.peer, each.tag});
    (each.is_send ? sent : destinations).push_back(each.tensor);
    if (!each.is_send) collective.received.push_back(lower::type_of(each.tensor));
  }
  const Tensors results = collective::run(collective, sent, messages[0].tensor.device());
  for (size_t i = 0; i < destinations.size(); ++i) overwrite(destinations[i], results.at(i));
}

void overwrite(const at::Tensor& destination, const at::Tensor& result) {
  const at::AutoDispatchBelowADInplaceOrView unseen;
  destination.copy_(result.reshape(destination.sizes()));
}

}  // namespace instep::collective
