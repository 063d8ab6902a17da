// Graves et al.'s "Connectionist temporal classification": the likelihood of a target, summed over
// all its alignments. A state is a label, or a blank before, between or after them.

#include "instep/hlo/loop.h"
#include "instep/lower/arrays.h"
#include "instep/lower/matrices.h"
#include "instep/lower/ops/exponential.h"

namespace instep::lower {
namespace {

using Lengths = std::vector<Number>;

Value impossible(Value like) { return lowest(context(), like.dtype()); }

// Toward later states, or earlier ones if `steps` is negative.
Value shifted_states(Value x, int64_t steps, Value fill) {
  const int64_t kept = std::clamp(steps, -x.size(-1), x.size(-1));
  const Shape none(x.rank(), 0);
  return pad(x, fill, with_size(none, x.rank() - 1, kept), with_size(none, x.rank() - 1, -kept));
}

// Its arrays are [sample, time, state], or broadcast to that.
struct Lattice {
  Lattice(Value log_probs, Value targets, const Lengths& frames, const Lengths& labels,
          int64_t blank) {
    require(log_probs.rank() == 3 && log_probs.count() > 0, "unsuitable operands");
    require_matrices({log_probs});
    const int64_t samples = log_probs.size(1);
    const int64_t classes = log_probs.size(2);
    const bool is_joined = targets.rank() == 1;
    require(std::ssize(frames) == samples && std::ssize(labels) == samples && blank >= 0 &&
                blank < classes &&
                (is_joined || (targets.rank() == 2 && targets.size(0) == samples)),
            "unsuitable operands");
    frame_counts = as_column(frames, log_probs.size(0));
    const Value label_counts = as_column(labels, targets.size(-1));
    last_state = label_counts * 2;
    // A longer target has no alignment.
    const int64_t longest = std::min(targets.size(-1), log_probs.size(0));
    const Value state = places({samples, 1, 2 * longest + 1}, 2);
    Value starts = places({samples, 1, 1}, 0) * targets.size(-1);
    if (is_joined) {
      starts = running_sum(label_counts, 0) - label_counts;
      context().check_values(equal(reduce_sum(label_counts, {0, 1, 2}), targets.count()),
                             "target_lengths must add up to the length of the targets.");
    }
    const Value all = pad(as_indices(flatten(targets)), scalar_like(state, 0), {0}, {1});
    class_of =
        select(equal(state % 2, 1) & (state < last_state), take(all, 0, starts + state / 2), blank);
    context().check_values((class_of >= 0) & (class_of < classes),
                           "a target is not one of the classes.");
    // A path may skip the blank between two labels that differ.
    may_skip_to = equal(state % 2, 1) &
                  not_equal(class_of, shifted_states(class_of, 2, scalar_like(state, blank)));
    by_sample = move_dim(log_probs, 0, 1);
    const Shape shape{samples, log_probs.size(0), state.size(2)};
    emissions = take_along(by_sample, 2, broadcast_to(class_of, shape));
  }

  static Value as_column(const Lengths& lengths, int64_t most) {
    Values each;
    for (const Number& length : lengths)
      each.push_back(
          reshape(length.to(DType::kI64, Range{0, static_cast<double>(most)}), {1, 1, 1}));
    return concatenate(each, 0);
  }

  // The log-probability of all paths up to each state and time, or from there to the end.
  Value sweep(bool is_forward) const {
    const int64_t times = emissions.size(1);
    const Value nowhere = broadcast_to(impossible(emissions), class_of.shape());
    const Value start =
        select(equal(column_numbers(class_of), last_state * (is_forward ? 0 : 1)), 0, nowhere);
    const Value start_time = is_forward ? frame_counts * 0 : frame_counts - 1;
    const Values state{emissions, nowhere, start, start_time, may_skip_to};
    return for_loop(times, state, [=](Value turn, Values now) {
      const Value time = is_forward ? turn : (times - 1) - turn;
      const Value before = select(equal(time, now[3]), now[2], now[1]);
      const Value none = impossible(before);
      const Value skipped = is_forward ? select(now[4], shifted_states(before, 2, none), none)
                                       : shifted_states(select(now[4], before, none), -2, none);
      const Value stepped = shifted_states(before, is_forward ? 1 : -1, none);
      now[1] = row_at(now[0], time) + log_add_exp(log_add_exp(before, stepped), skipped);
      const Value zero = scalar_like(time, 0);
      now[0] = dynamic_update_slice(now[0], now[1], {zero, time, zero});
      return now;
    })[0];
  }

  Value by_sample;
  Value frame_counts;
  Value last_state;
  Value class_of;
  Value may_skip_to;
  Value emissions;
};

Values alignment_loss(Value log_probs, Value targets, const Lengths& frames, const Lengths& labels,
                      int64_t blank) {
  const Lattice lattice(log_probs, targets, frames, labels, blank);
  const Value forward = lattice.sweep(true);
  const auto at_end = [&](int64_t back) {
    const Value is_there = equal(row_numbers(forward), lattice.frame_counts - 1) &
                           equal(column_numbers(forward), lattice.last_state - back);
    return reduce_max(select(is_there, forward, impossible(forward)), {1, 2});
  };
  const Value is_empty = flatten(equal(lattice.frame_counts + lattice.last_state, 0));
  return {select(is_empty, 0, -log_add_exp(at_end(0), at_end(1))), forward};
}

// As in PyTorch, it takes the log-probabilities to come from a log_softmax.
Value alignment_loss_backward(Value grad, Value log_probs, Value targets, const Lengths& frames,
                              const Lengths& labels, Value losses, Value forward, int64_t blank,
                              bool zeroes_infinity) {
  const Lattice lattice(log_probs, targets, frames, labels, blank);
  require(forward.type() == lattice.emissions.type(), "the saved results do not match");
  const Value loss = along_dim(losses, 0, 3);
  const Value shares = select(column_numbers(forward) <= lattice.last_state,
                              exp(forward + lattice.sweep(false) - lattice.emissions + loss), 0);
  const Value each_class = zeros(shares.dtype(), lattice.by_sample.shape());
  const Value taken =
      put_along(each_class, 2, broadcast_to(lattice.class_of, shares.shape()), shares, add);
  const Value is_hopeless = equal(loss, -impossible(loss));
  Value counts = row_numbers(forward) < lattice.frame_counts;
  if (zeroes_infinity) counts = counts & ~is_hopeless;
  const Value grads = select(is_hopeless, loss - loss, exp(lattice.by_sample) - taken);
  return move_dim(select(counts, grads * along_dim(grad, 0, 3), 0), 0, 1);
}

INSTEP_LOWER("_ctc_loss", alignment_loss);
INSTEP_LOWER("_ctc_loss_backward", alignment_loss_backward);

}  // namespace
}  // namespace instep::lower
