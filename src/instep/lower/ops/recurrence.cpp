// The parts of device/recurrence.cpp. They exist only as kernels: elsewhere, a recurrent layer is
// PyTorch's own loop over its steps.

#include <numeric>

#include <torch/library.h>

#include "instep/base/cell.h"
#include "instep/lower/kernel.h"

namespace instep::lower {
namespace {

// See cpu/tuned/recurrence.h.
struct Layer {
  Layer(Value weights, const Shape& step_sizes, int64_t kind, bool is_reversed)
      : cell(static_cast<Cell>(kind)),
        width(weights.size(1)),
        row_count(std::reduce(step_sizes.begin(), step_sizes.end())),
        attributes{
            {"step_sizes", step_sizes}, {"cell", kind}, {"is_reversed", int64_t{is_reversed}}} {
    require(kind >= 0 && kind <= static_cast<int64_t>(Cell::kLstm) && !step_sizes.empty() &&
                step_sizes.back() > 0 && std::ranges::is_sorted(step_sizes, std::greater()) &&
                weights.type() == Type{DType::kF32, {gates_of(cell) * width, width}} &&
                suits_tuned_kernel({weights}),
            "an unsuitable layer");
    state = {DType::kF32, {step_sizes[0], width}};
  }

  Type rows(int64_t parts = 1) const { return {DType::kF32, {row_count, parts * width}}; }

  Cell cell;
  int64_t width;
  int64_t row_count;
  Type state;
  KernelAttributes attributes;
};

// Gives the last two states, the outputs, the state that each row got, and its notes.
Values recur(Value weights, const Shape& step_sizes, int64_t cell, bool is_reversed, Value hidden,
             Value memory, Value inputs, Value bias) {
  const Layer layer(weights, step_sizes, cell, is_reversed);
  require(types_of({hidden, memory, inputs, bias}) ==
              std::vector{layer.state, layer.state, layer.rows(gates_of(layer.cell)),
                          Type{DType::kF32, {weights.size(0)}}},
          "the operands do not match");
  return call_cpu_kernel(
      "recur", "", {weights, hidden, memory, inputs, bias},
      {layer.state, layer.state, layer.rows(), layer.rows(), layer.rows(notes_of(layer.cell))},
      layer.attributes);
}

// Gives the gradients of the first two states, of the inputs, and of a GRU's gates.
Values recur_backward(Value weights, const Shape& step_sizes, int64_t cell, bool is_reversed,
                      Value hidden_grad, Value memory_grad, Value output_grad, Value previous,
                      Value notes) {
  const Layer layer(weights, step_sizes, cell, is_reversed);
  const Values operands{weights, hidden_grad, memory_grad, output_grad, previous, notes};
  require(types_of(operands) == std::vector{weights.type(), layer.state, layer.state, layer.rows(),
                                            layer.rows(), layer.rows(notes_of(layer.cell))},
          "the operands do not match");
  std::vector results{layer.state, layer.state, layer.rows(gates_of(layer.cell))};
  if (layer.cell == Cell::kGru) results.push_back(results.back());
  Values grads = call_cpu_kernel("recur_backward", "", operands, results, layer.attributes);
  grads.resize(4);
  return grads;
}

INSTEP_LOWER("instep::recur", recur);
INSTEP_LOWER("instep::recur_backward", recur_backward);

}  // namespace

TORCH_LIBRARY_FRAGMENT(instep, library) {
  library.def(
      "recur(Tensor weights, int[] step_sizes, int cell, bool is_reversed, Tensor hidden, "
      "Tensor memory, Tensor inputs, Tensor bias) -> (Tensor, Tensor, Tensor, Tensor, Tensor)");
  library.def(
      "recur_backward(Tensor weights, int[] step_sizes, int cell, bool is_reversed, "
      "Tensor hidden_grad, Tensor memory_grad, Tensor output_grad, Tensor previous, Tensor notes) "
      "-> (Tensor, Tensor, Tensor, Tensor)");
}

}  // namespace instep::lower
