// The weights are packed once for all steps. Each thread takes some samples through all of them, so
// none waits for another.

#include "instep/cpu/simd/recurrence.h"

#include <algorithm>
#include <numeric>

#include "instep/cpu/simd/panels.h"

namespace instep::cpu::tuned::INSTEP_INSTRUCTION_SET {
namespace {

INSTEP_SIMD inline Floats logistic(Floats x) { return 1 / (1 + exp(x < -87 ? splat(87) : -x)); }

INSTEP_SIMD inline Floats tanh(Floats x) {
  const Floats size = x < 0 ? -x : x;
  const Floats decay = exp(-2 * size);
  const Floats far = (1 - decay) / (1 + decay);
  // Near zero that cancels, and Taylor's series does not.
  const Floats square = x * x;
  Floats series = splat(62.F / 2835);
#pragma GCC unroll 4
  for (const float term : {-17.F / 315, 2.F / 15, -1.F / 3, 1.F})
    series = fma(series, square, splat(term));
  return size < 0.25F ? x * series : x < 0 ? -far : far;
}

// A vector's worth of one row, whose parts are `width` apart.
struct Parts {
  INSTEP_SIMD Floats operator[](int64_t part) const { return load(data + part * width, lanes); }
  INSTEP_SIMD void set(int64_t part, Floats x) const { store(data + part * width, x, lanes); }

  float* data;
  int64_t width;
  int64_t lanes;
};

// `gates` are the state's share of them. Returns the new state.
INSTEP_SIMD [[gnu::always_inline]] inline Floats advance(Cell cell, Parts inputs, Parts gates,
                                                         Parts hidden, Parts memory, Parts notes) {
  if (cell == Cell::kLstm) {
    const Floats admit = logistic(inputs[0] + gates[0]);
    const Floats keep = logistic(inputs[1] + gates[1]);
    const Floats fresh = tanh(inputs[2] + gates[2]);
    const Floats show = logistic(inputs[3] + gates[3]);
    const Floats old = memory[0];
    const Floats next = keep * old + admit * fresh;
    const Floats squashed = tanh(next);
    memory.set(0, next);
    notes.set(0, admit);
    notes.set(1, keep);
    notes.set(2, fresh);
    notes.set(3, show);
    notes.set(4, old);
    notes.set(5, squashed);
    return show * squashed;
  }
  if (cell == Cell::kGru) {
    const Floats reset = logistic(inputs[0] + gates[0]);
    const Floats keep = logistic(inputs[1] + gates[1]);
    const Floats fresh = tanh(inputs[2] + reset * gates[2]);
    notes.set(0, reset);
    notes.set(1, keep);
    notes.set(2, fresh);
    notes.set(3, gates[2]);
    return (hidden[0] - fresh) * keep + fresh;
  }
  const Floats sum = inputs[0] + gates[0];
  const Floats next = cell == Cell::kTanh ? tanh(sum) : sum < 0 ? splat(0) : sum;
  notes.set(0, next);
  return next;
}

// Returns the part of the old state's gradient that does not pass through the weights.
INSTEP_SIMD [[gnu::always_inline]] inline Floats retreat(Cell cell, Floats grad, Parts notes,
                                                         Parts previous, Parts memory_grad,
                                                         Parts input_grads, Parts gate_grads) {
  if (cell == Cell::kLstm) {
    const Floats admit = notes[0];
    const Floats keep = notes[1];
    const Floats fresh = notes[2];
    const Floats show = notes[3];
    const Floats squashed = notes[5];
    const Floats next_grad = memory_grad[0] + grad * show * (1 - squashed * squashed);
    input_grads.set(0, next_grad * fresh * admit * (1 - admit));
    input_grads.set(1, next_grad * notes[4] * keep * (1 - keep));
    input_grads.set(2, next_grad * admit * (1 - fresh * fresh));
    input_grads.set(3, grad * squashed * show * (1 - show));
    memory_grad.set(0, next_grad * keep);
    return splat(0);
  }
  if (cell == Cell::kGru) {
    const Floats reset = notes[0];
    const Floats keep = notes[1];
    const Floats fresh = notes[2];
    const Floats fresh_grad = grad * (1 - keep) * (1 - fresh * fresh);
    const Floats reset_grad = fresh_grad * notes[3] * reset * (1 - reset);
    const Floats keep_grad = grad * (previous[0] - fresh) * keep * (1 - keep);
    for (const Parts& grads : {input_grads, gate_grads}) {
      grads.set(0, reset_grad);
      grads.set(1, keep_grad);
    }
    input_grads.set(2, fresh_grad);
    gate_grads.set(2, fresh_grad * reset);
    return grad * keep;
  }
  const Floats next = notes[0];
  input_grads.set(0, cell == Cell::kTanh ? grad * (1 - next * next) : next <= 0 ? splat(0) : grad);
  return splat(0);
}

// Some samples at one step.
struct Step {
  // Of the first, among the rows and among the samples.
  int64_t row;
  int64_t sample;
  int64_t count;
};

template <class Action>
void for_each_step(const Recurrence& layer, bool is_backward, Action action) {
  const Offsets sizes = layer.step_sizes;
  Table starts(sizes.size());
  std::exclusive_scan(sizes.begin(), sizes.end(), starts.begin(), int64_t{0});
  const int64_t work = std::ssize(sizes) * layer.weights.height() * layer.weights.width();
  layer.parallel_for(
      sizes[0], kMultiplicationsForAThread / work + 1, [&](int64_t begin, int64_t end) {
        const ScratchMatrix spare(end - begin, layer.weights.height());
        for (size_t i = 0; i < sizes.size(); ++i) {
          const size_t step = layer.is_reversed != is_backward ? sizes.size() - 1 - i : i;
          const int64_t count = std::min(end, sizes[step]) - begin;
          if (count > 0) action(Step{starts[step] + begin, begin, count}, spare);
        }
      });
}

// The first of the parts that a row of an array has, from that column on.
struct Place {
  Parts operator()(const float* array, int64_t row, int64_t parts = 1) const {
    // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): inputs are only read.
    return {const_cast<float*>(array) + row * parts * width + column, width, width - column};
  }

  int64_t width;
  int64_t column;
};

INSTEP_SIMD void advance_rows(const Recurrence& layer, Step step, const ScratchMatrix& gates,
                              const float* inputs, float* outputs) {
  const Cell cell = layer.cell;
  for (int64_t i = 0; i < step.count; ++i) {
    const int64_t row = step.row + i;
    for (Place at{layer.weights.width(), 0}; at.column < at.width; at.column += kLanes) {
      const Parts hidden = at(layer.hidden, step.sample + i);
      at(layer.previous, row).set(0, hidden[0]);
      const Floats next =
          advance(cell, at(inputs, row, gates_of(cell)), at(gates.row(i), 0), hidden,
                  at(layer.memory, step.sample + i), at(layer.notes, row, notes_of(cell)));
      hidden.set(0, next);
      at(outputs, row).set(0, next);
    }
  }
}

INSTEP_SIMD void retreat_rows(const Recurrence& layer, Step step, const float* output_grads,
                              float* input_grads, float* gate_grads) {
  const Cell cell = layer.cell;
  for (int64_t i = 0; i < step.count; ++i) {
    const int64_t row = step.row + i;
    for (Place at{layer.weights.width(), 0}; at.column < at.width; at.column += kLanes) {
      const Parts hidden = at(layer.hidden, step.sample + i);
      hidden.set(0, retreat(cell, hidden[0] + at(output_grads, row)[0],
                            at(layer.notes, row, notes_of(cell)), at(layer.previous, row),
                            at(layer.memory, step.sample + i), at(input_grads, row, gates_of(cell)),
                            at(gate_grads, row, gates_of(cell))));
    }
  }
}

}  // namespace

void recur(const Recurrence& layer, const float* inputs, const float* bias, float* outputs) {
  const Packed weights(layer.weights.transposed());
  const int64_t width = layer.weights.width();
  const int64_t all_gates = layer.weights.height();
  for_each_step(layer, false, [&](Step step, const ScratchMatrix& gates) {
    for (int64_t i = 0; i < step.count; ++i) std::copy_n(bias, all_gates, gates.row(i));
    multiply(strided(gates), Strided{layer.hidden, width}.from(step.sample), weights.from(0),
             {step.count, all_gates, width}, /*accumulates=*/true);
    advance_rows(layer, step, gates, inputs, outputs);
  });
}

void recur_backward(const Recurrence& layer, const float* output_grads, float* input_grads,
                    float* gate_grads) {
  const Packed weights(layer.weights);
  const int64_t width = layer.weights.width();
  const int64_t all_gates = layer.weights.height();
  for_each_step(layer, true, [&](Step step, const ScratchMatrix& /*spare*/) {
    retreat_rows(layer, step, output_grads, input_grads, gate_grads);
    multiply(Strided{layer.hidden, width}.from(step.sample),
             Strided{gate_grads, all_gates}.from(step.row), weights.from(0),
             {step.count, width, all_gates}, /*accumulates=*/true);
  });
}

}  // namespace instep::cpu::tuned::INSTEP_INSTRUCTION_SET
