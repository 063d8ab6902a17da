#include "instep/hlo/window.h"

namespace instep::hlo {

Values reduce_windows(const Values& inputs, const Values& initial, std::vector<Window> windows,
                      const Builder::Body& body) {
  const Value first = inputs.at(0);
  require(std::ssize(windows) <= first.rank(), "too many windows for ", first.type());
  windows.insert(windows.begin(), first.rank() - windows.size(), Window{});
  Shape shape;
  Shape sizes;
  Shape strides;
  Shape dilations;
  Shape padding;
  for (int64_t dim = 0; dim < first.rank(); ++dim) {
    const Window& window = windows[dim];
    require(window.size > 0 && window.stride > 0 && window.dilation > 0, "an empty window");
    const int64_t room = first.size(dim) + window.low + window.high - window.span();
    shape.push_back(room < 0 ? 0 : room / window.stride + 1);
    sizes.push_back(window.size);
    strides.push_back(window.stride);
    dilations.push_back(window.dilation);
    padding.insert(padding.end(), {window.low, window.high});
  }
  std::vector<Type> results;
  for (const Value input : inputs) results.push_back({input.dtype(), shape});
  Values operands = inputs;
  operands.insert(operands.end(), initial.begin(), initial.end());
  Values scalars = initial;
  scalars.insert(scalars.end(), initial.begin(), initial.end());
  return first.builder().emit("stablehlo.reduce_window", operands, results,
                              {{"padding", padding},
                               {"window_dimensions", sizes},
                               {"window_strides", strides},
                               {"window_dilations", dilations}},
                              {first.builder().region(types_of(scalars), body)});
}

Value reduce_windows(Value x, Value initial, const std::vector<Window>& windows,
                     const Combine& combine) {
  return reduce_windows(Values{x}, Values{initial}, windows,
                        [&](const Values& pair) { return Values{combine(pair[0], pair[1])}; })[0];
}

// XLA recognizes this window, and takes time that is nearly linear.
Value scan(Value x, Value initial, int64_t dim, const Combine& combine) {
  if (x.count() <= 1) return x;
  std::vector<Window> windows(x.rank());
  windows.at(dim) = {.size = x.size(dim), .low = x.size(dim) - 1};
  return reduce_windows(x, initial, windows, combine);
}

}  // namespace instep::hlo
