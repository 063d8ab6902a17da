#pragma once

#include <string>
#include <vector>

#include "instep/collective/replica.h"
#include "instep/transport/call.h"

namespace instep::collective {

using transport::Kind;
using transport::Reduce;
using Tensors = std::vector<at::Tensor>;

Reduce parse_reduce(std::string_view name);
std::string_view name_of(Reduce op);

// One call of a collective, without its tensors.
struct Collective {
  // As the user knows it, for errors. Replicas must agree on this too.
  std::string name;
  Kind kind = Kind::kBarrier;
  Reduce op = Reduce::kSum;
  // Resolved.
  Group group;
  // In lockstep, those who launch it together, in rising order. Their groups are shifts of this
  // one.
  Group party;
  // The dimension that is divided among the ranks, and the one along which their parts are joined.
  int64_t split_dim = 0;
  int64_t join_dim = 0;
  // As in transport::Call.
  std::vector<int64_t> route;
  // For an exchange, the types of what it receives.
  std::vector<hlo::Type> received;
  Line line = nullptr;

  bool splits() const { return kind == Kind::kReduceScatter || kind == Kind::kAllToAll; }
  bool joins() const { return kind == Kind::kAllGather || kind == Kind::kAllToAll; }
  bool reduces() const { return kind == Kind::kAllReduce || kind == Kind::kReduceScatter; }
  // Whether it is a fetch in which all ranks have one source.
  bool is_broadcast() const;

  // What the transport moves for an input of this type, and gives back: the parts come first.
  hlo::Type sent_type(hlo::Type input) const;
  hlo::Type arrived_type(const hlo::Type& input) const;
  // The result.
  hlo::Type output_type(hlo::Type input) const;

  std::string describe(const std::vector<hlo::Type>& inputs) const;
  // As all the groups that tile its party see it.
  graph::Meeting meeting(const std::vector<hlo::Type>& inputs) const;

  // To and from the integers that make it part of an op's signature. The name and the line travel
  // apart.
  std::vector<int64_t> encode() const;
  static Collective decode(std::span<const int64_t> words);
};

}  // namespace instep::collective
