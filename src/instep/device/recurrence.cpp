// PyTorch would record a recurrent layer as a dozen ops for each step. On the CPU, this makes it
// one product for the inputs of all steps, and one kernel.

#include <numeric>

#include <ATen/ops/cat.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/gru_native.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/lstm_native.h>
#include <ATen/ops/rnn_relu_native.h>
#include <ATen/ops/rnn_tanh_native.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <torch/library.h>

#include "instep/base/cell.h"
#include "instep/device/device.h"
#include "instep/device/fused.h"
#include "instep/device/storage.h"

namespace instep::device {
namespace {

// Rows are in the order of a PackedSequence.
struct Steps {
  std::vector<int64_t> sizes;
  Cell cell;
  bool is_reversed;
};

// The next state and memory of some samples. `gates` are the state's share.
std::pair<at::Tensor, at::Tensor> next_state(Cell cell, const at::Tensor& inputs,
                                             const at::Tensor& gates, const at::Tensor& hidden,
                                             const at::Tensor& memory) {
  if (cell == Cell::kTanh) return {inputs.add(gates).tanh(), memory};
  if (cell == Cell::kRelu) return {inputs.add(gates).relu(), memory};
  const variable_list sums = inputs.add(gates).chunk(gates_of(cell), 1);
  if (cell == Cell::kLstm) {
    const at::Tensor next =
        sums[1].sigmoid().mul(memory).add(sums[0].sigmoid().mul(sums[2].tanh()));
    return {sums[3].sigmoid().mul(next.tanh()), next};
  }
  const at::Tensor fresh =
      inputs.chunk(3, 1)[2].add(sums[0].sigmoid().mul(gates.chunk(3, 1)[2])).tanh();
  return {hidden.sub(fresh).mul(sums[1].sigmoid()).add(fresh), memory};
}

// It takes and gives what Recurrence does.
variable_list recur_by_formula(const variable_list& given, const Steps& steps) {
  at::Tensor hidden = given[1];
  at::Tensor memory = given[2];
  variable_list rows = given[3].split_with_sizes(steps.sizes);
  for (size_t i = 0; i < rows.size(); ++i) {
    at::Tensor& row = rows[steps.is_reversed ? rows.size() - 1 - i : i];
    const int64_t count = row.size(0);
    const at::Tensor active = hidden.slice(0, 0, count);
    const auto [next, next_memory] = next_state(
        steps.cell, row, at::linear(active, given[0], given[4]), active, memory.slice(0, 0, count));
    hidden = at::cat({row = next, hidden.slice(0, count)});
    memory = at::cat({next_memory, memory.slice(0, count)});
  }
  return {hidden, memory, at::cat(rows)};
}

// One direction of one layer, in float32. Gives the last two states and the outputs.
struct Recurrence : torch::autograd::Function<Recurrence> {
  static variable_list forward(AutogradContext* context, const at::Tensor& weights,
                               const at::Tensor& hidden, const at::Tensor& memory,
                               const at::Tensor& inputs, const at::Tensor& bias,
                               const Steps& steps) {
    static const OwnOp recur("instep::recur");
    const auto cell = static_cast<int64_t>(steps.cell);
    const variable_list results =
        recur({weights, steps.sizes, cell, steps.is_reversed, hidden, memory, inputs, bias});
    context->save_for_backward({weights, hidden, memory, inputs, bias, results[3], results[4]});
    context->saved_data["steps"] = std::tuple(steps.sizes, cell, steps.is_reversed);
    return {results.begin(), results.begin() + 3};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    static const OwnOp differentiate("instep::recur_backward");
    const variable_list saved = context->get_saved_variables();
    const auto [sizes, cell, is_reversed] =
        context->saved_data["steps"].to<std::tuple<std::vector<int64_t>, int64_t, bool>>();
    if (c10::GradMode::is_enabled()) {
      const Steps steps{sizes, static_cast<Cell>(cell), is_reversed};
      variable_list results = differentiate_by_formula(
          {saved.begin(), saved.begin() + 5}, grads,
          [&](const variable_list& given) { return recur_by_formula(given, steps); });
      results.emplace_back();
      return results;
    }
    const variable_list found = differentiate(
        {saved[0], sizes, cell, is_reversed, grads[0], grads[1], grads[2], saved[5], saved[6]});
    const at::Tensor& gate_grads = found[3].defined() ? found[3] : found[2];
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastXLA);
    return {context->needs_input_grad(0) ? gate_grads.t().mm(saved[5]) : at::Tensor(),
            found[0],
            found[1],
            found[2],
            context->needs_input_grad(4) ? gate_grads.sum(0) : at::Tensor(),
            {}};
  }
};

// The arguments that the ops share.
struct Network {
  int64_t directions() const { return is_bidirectional ? 2 : 1; }
  int64_t stride() const { return has_biases ? 4 : 2; }

  // If not, PyTorch's own loop computes it, or says what is wrong.
  bool suits_kernel(const at::Tensor& x, int64_t samples) const {
    variable_list all{x};
    all.insert(all.end(), states.begin(), states.end());
    all.insert(all.end(), parameters.begin(), parameters.end());
    const int64_t count = layers * directions();
    if (!are_ordinary(all) || std::ssize(states) != (cell == Cell::kLstm ? 2 : 1) || count < 1 ||
        std::ssize(parameters) != count * stride() || states[0].dim() != 3) {
      return false;
    }
    const int64_t width = states[0].size(2);
    const int64_t gates = gates_of(cell) * width;
    const auto fits = [&](const at::Tensor& each) {
      return each.dtype() == x.dtype() && !part_of(each);
    };
    bool has_shapes = std::ranges::all_of(states, [&](const at::Tensor& state) {
      return state.sizes().equals({count, samples, width});
    });
    for (int64_t i = 0; i < std::ssize(parameters); ++i) {
      const at::IntArrayRef sizes = parameters[i].sizes();
      has_shapes &= i % stride() == 0   ? sizes.size() == 2 && sizes[0] == gates
                    : i % stride() == 1 ? sizes.equals({gates, width})
                                        : sizes.equals({gates});
    }
    // The kernel's rows mix samples and time, so SPMD could not divide them.
    return has_shapes && suits_tuned_kernels(x) &&
           !Device::at(x.device().index()).target().is_partitioned() &&
           std::ranges::all_of(all, fits);
  }

  // The outputs, and then the last states.
  variable_list run(at::Tensor rows, const std::vector<int64_t>& step_sizes) const {
    const at::ScalarType dtype = rows.scalar_type();
    std::array<variable_list, 2> last;
    for (int64_t layer = 0; layer < layers; ++layer) {
      if (layer > 0) rows = at::dropout(rows, dropout, is_training);
      variable_list outputs;
      for (int64_t i = layer * directions(); i < (layer + 1) * directions(); ++i) {
        const at::TensorList own = parameters.slice(i * stride(), stride());
        const at::Tensor inputs = at::linear(rows, own[0], has_biases ? own[2] : at::Tensor());
        const at::Tensor bias = has_biases ? own[3] : at::zeros(own[1].size(0), own[1].options());
        // A cell with no memory gets its state in that place, and leaves it alone.
        const variable_list results =
            Recurrence::apply(own[1].to(at::kFloat), states.front()[i].to(at::kFloat),
                              states.back()[i].to(at::kFloat), inputs.to(at::kFloat),
                              bias.to(at::kFloat), Steps{step_sizes, cell, !outputs.empty()});
        for (const int part : {0, 1}) last[part].push_back(results[part].to(dtype));
        outputs.push_back(results[2].to(dtype));
      }
      rows = is_bidirectional ? at::cat(outputs, 1) : outputs[0];
    }
    variable_list results{rows};
    for (size_t i = 0; i < states.size(); ++i) results.push_back(at::stack(last[i]));
    return results;
  }

  Cell cell;
  at::TensorList states;
  at::TensorList parameters;
  bool has_biases;
  int64_t layers;
  double dropout;
  bool is_training;
  bool is_bidirectional;
};

template <Cell kCell>
using State = std::conditional_t<kCell == Cell::kLstm, at::TensorList, const at::Tensor&>;
template <Cell kCell>
using Results =
    std::conditional_t<kCell == Cell::kLstm, std::tuple<at::Tensor, at::Tensor, at::Tensor>,
                       std::tuple<at::Tensor, at::Tensor>>;

template <Cell kCell>
Results<kCell> as_tuple(const variable_list& results) {
  if constexpr (kCell == Cell::kLstm) {
    return {results[0], results[1], results[2]};
  } else {
    return {results[0], results[1]};
  }
}

template <Cell kCell, Results<kCell> (*kPyTorchs)(const at::Tensor&, State<kCell>, at::TensorList,
                                                  bool, int64_t, double, bool, bool, bool)>
Results<kCell> on_padded(const at::Tensor& x, State<kCell> state, at::TensorList parameters,
                         bool has_biases, int64_t layers, double dropout, bool is_training,
                         bool is_bidirectional, bool is_batch_first) {
  const Network network{kCell,  state,   parameters,  has_biases,
                        layers, dropout, is_training, is_bidirectional};
  if (x.dim() != 3 || !are_ordinary(x) ||
      !network.suits_kernel(x, x.size(is_batch_first ? 0 : 1))) {
    return kPyTorchs(x, state, parameters, has_biases, layers, dropout, is_training,
                     is_bidirectional, is_batch_first);
  }
  const at::Tensor steps = is_batch_first ? x.transpose(0, 1) : x;
  variable_list results =
      network.run(steps.flatten(0, 1), std::vector(steps.size(0), steps.size(1)));
  results[0] = results[0].view({steps.size(0), steps.size(1), -1});
  if (is_batch_first) results[0] = results[0].transpose(0, 1);
  return as_tuple<kCell>(results);
}

template <Cell kCell,
          Results<kCell> (*kPyTorchs)(const at::Tensor&, const at::Tensor&, State<kCell>,
                                      at::TensorList, bool, int64_t, double, bool, bool)>
Results<kCell> on_packed(const at::Tensor& rows, const at::Tensor& step_sizes, State<kCell> state,
                         at::TensorList parameters, bool has_biases, int64_t layers, double dropout,
                         bool is_training, bool is_bidirectional) {
  const Network network{kCell,  state,   parameters,  has_biases,
                        layers, dropout, is_training, is_bidirectional};
  std::vector<int64_t> sizes;
  if (are_ordinary(rows) && rows.dim() == 2 && step_sizes.is_cpu() && step_sizes.dim() == 1 &&
      step_sizes.is_contiguous() && step_sizes.scalar_type() == at::kLong) {
    const auto* const first = step_sizes.const_data_ptr<int64_t>();
    sizes.assign(first, first + step_sizes.numel());
  }
  if (sizes.empty() || sizes.back() < 1 || !std::ranges::is_sorted(sizes, std::greater()) ||
      std::reduce(sizes.begin(), sizes.end()) != rows.size(0) ||
      !network.suits_kernel(rows, sizes[0])) {
    return kPyTorchs(rows, step_sizes, state, parameters, has_biases, layers, dropout, is_training,
                     is_bidirectional);
  }
  return as_tuple<kCell>(network.run(rows, sizes));
}

void register_recurrences(torch::Library& library) {
  library.impl("lstm.input", on_padded<Cell::kLstm, at::native::lstm>);
  library.impl("lstm.data", on_packed<Cell::kLstm, at::native::lstm>);
  library.impl("gru.input", on_padded<Cell::kGru, at::native::gru>);
  library.impl("gru.data", on_packed<Cell::kGru, at::native::gru>);
  library.impl("rnn_tanh.input", on_padded<Cell::kTanh, at::native::rnn_tanh>);
  library.impl("rnn_tanh.data", on_packed<Cell::kTanh, at::native::rnn_tanh>);
  library.impl("rnn_relu.input", on_padded<Cell::kRelu, at::native::rnn_relu>);
  library.impl("rnn_relu.data", on_packed<Cell::kRelu, at::native::rnn_relu>);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, AutogradXLA, library) { register_recurrences(library); }

TORCH_LIBRARY_IMPL(aten, XLA, library) { register_recurrences(library); }

}  // namespace instep::device
