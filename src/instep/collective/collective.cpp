#include "instep/collective/collective.h"

#include <algorithm>
#include <array>

#include "instep/collective/tiling.h"
#include "instep/lower/dtype.h"

namespace instep::collective {
namespace {

constexpr std::array<std::string_view, 8> kReduceNames{"sum", "mean", "product", "min",
                                                       "max", "and",  "or",      "xor"};

std::string describe_types(const std::vector<hlo::Type>& types) {
  std::string each = join(types, ", ", [](const hlo::Type& type) {
    return text(c10::getDtypeNames(lower::scalar_type_of(type.dtype)).first, "[", join(type.shape),
                "]");
  });
  if (types.size() <= 4) return each;
  // An error shows only the start of a long list, so lead with what tells two apart.
  int64_t elements = 0;
  for (const hlo::Type& type : types) elements += hlo::element_count(type.shape);
  return text(types.size(), " tensors of ", elements, " elements: ", each);
}

std::string describe_messages(std::string_view verb, std::string_view preposition,
                              const std::vector<hlo::Type>& types, std::span<const int64_t> route) {
  std::string words;
  for (size_t i = 0; i < types.size(); ++i) {
    words += text(verb, describe_types({types[i]}), preposition, route[2 * i],
                  route[2 * i + 1] != 0 ? text(" with tag ", route[2 * i + 1]) : "", "; ");
  }
  return words;
}

std::string describe_party(const Group& party) {
  if (party.back() - party.front() + 1 != std::ssize(party)) return text("[", join(party), "]");
  return text(party.front(), " to ", party.back());
}

std::string describe_among(const Collective& call, std::string members,
                           const std::vector<hlo::Type>& inputs) {
  std::vector<std::string> parts{std::move(members)};
  if (call.reduces()) parts.push_back(text("op=", name_of(call.op)));
  if (call.splits()) parts.push_back(text(call.joins() ? "split_dim=" : "dim=", call.split_dim));
  if (call.joins()) parts.push_back(text(call.splits() ? "concat_dim=" : "dim=", call.join_dim));
  if (call.kind == Kind::kFetch) parts.push_back(text("sources=[", join(call.route), "]"));
  if (!inputs.empty())
    parts.insert(inputs.size() <= 4 ? parts.begin() : parts.end(), describe_types(inputs));
  return text(call.name, "(", join(parts), ")");
}

}  // namespace

Reduce parse_reduce(std::string_view name) {
  const auto* found = std::ranges::find(kReduceNames, name);
  TORCH_CHECK_VALUE(found != kReduceNames.end(), "There is no reduction \"", name,
                    "\". Choose from ", join(kReduceNames), ".");
  return static_cast<Reduce>(found - kReduceNames.begin());
}

std::string_view name_of(Reduce op) { return kReduceNames.at(static_cast<size_t>(op)); }

bool Collective::is_broadcast() const {
  return kind == Kind::kFetch && route[0] >= 0 &&
         std::ranges::count(route, route[0]) == std::ssize(route);
}

hlo::Type Collective::sent_type(hlo::Type input) const {
  if (!splits()) return input;
  input.shape[split_dim] /= std::ssize(group);
  input.shape.insert(input.shape.begin(), std::ssize(group));
  return input;
}

hlo::Type Collective::arrived_type(const hlo::Type& input) const {
  hlo::Type type = sent_type(input);
  if (kind == Kind::kReduceScatter) type.shape.erase(type.shape.begin());
  if (kind == Kind::kAllGather) type.shape.insert(type.shape.begin(), std::ssize(group));
  return type;
}

hlo::Type Collective::output_type(hlo::Type input) const {
  if (joins() && input.rank() == 0) input.shape = {1};
  if (splits()) input.shape[split_dim] /= std::ssize(group);
  if (joins()) input.shape[join_dim] *= std::ssize(group);
  return input;
}

std::string Collective::describe(const std::vector<hlo::Type>& inputs) const {
  if (kind == Kind::kExchange) {
    const std::string messages = describe_messages("send ", " to replica ", inputs, route) +
                                 describe_messages("receive ", " from replica ", received,
                                                   std::span(route).subspan(2 * inputs.size()));
    return text(name, "(", messages.substr(0, messages.size() - 2), ")");
  }
  return describe_among(*this, text("group=[", join(group), "]"), inputs);
}

graph::Meeting Collective::meeting(const std::vector<hlo::Type>& inputs) const {
  constexpr std::array kKindNames{"barrier",        "all_reduce", "all_gather",
                                  "reduce_scatter", "all_to_all", "permute"};
  const Group shape = first_tile(places_in(party, group));
  const std::string members =
      text("groups like [", join(hlo::pick(party, shape)), "] among ", describe_party(party));
  return {.description = describe_among(*this, members, inputs),
          .kind = is_broadcast() ? "broadcast" : kKindNames.at(static_cast<size_t>(kind)),
          .group_size = std::ssize(group),
          .party = party};
}

std::vector<int64_t> Collective::encode() const {
  std::vector<int64_t> words{static_cast<int64_t>(kind), static_cast<int64_t>(op), split_dim,
                             join_dim};
  const auto append = [&](const std::vector<int64_t>& list) {
    words.push_back(std::ssize(list));
    words.insert(words.end(), list.begin(), list.end());
  };
  append(group);
  append(party);
  append(route);
  for (const hlo::Type& type : received) {
    words.push_back(static_cast<int64_t>(type.dtype));
    append(type.shape);
  }
  return words;
}

Collective Collective::decode(std::span<const int64_t> words) {
  auto next = words.begin();
  const auto list = [&] {
    const auto first = next + 1;
    next = first + *next;
    return std::vector(first, next);
  };
  Collective collective;
  collective.kind = static_cast<Kind>(*next++);
  collective.op = static_cast<Reduce>(*next++);
  collective.split_dim = *next++;
  collective.join_dim = *next++;
  collective.group = list();
  collective.party = list();
  collective.route = list();
  while (next != words.end()) {
    const auto dtype = static_cast<hlo::DType>(*next++);
    collective.received.push_back({dtype, list()});
  }
  return collective;
}

}  // namespace instep::collective
