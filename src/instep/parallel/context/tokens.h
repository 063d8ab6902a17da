#pragma once

// Activations whose tokens are divided among a context group. All its members compute one loss.

#include "instep/parallel/activations/split.h"

namespace instep::parallel {

// Which tokens of a tensor this replica holds.
struct TokenShare {
  // Nothing unless its tokens are divided, along a dimension other than its last.
  static std::optional<TokenShare> of(const at::Tensor& x);

  // This replica's part of `x`, with zeros for padding. The gradient is the parts' together.
  at::Tensor take(const at::Tensor& x) const;
  // The reverse. Nothing is sent.
  at::Tensor show(const at::Tensor& local) const;
  // Whether the sequence does not divide evenly.
  bool is_padded() const { return place.run * std::ssize(group) != place.period; }

  Place place;
  collective::Group group;
};

// The same values, divided along dim -2. One that is divided already stays as it is.
at::Tensor divided_by_tokens(const at::Tensor& x, const collective::Group& group);

}  // namespace instep::parallel
