#pragma once

#include <cstdint>

namespace instep {

// The cells of PyTorch's recurrent layers.
enum class Cell : uint8_t { kTanh, kRelu, kGru, kLstm };

// These count vectors of the state's width, for one sample at one step.
constexpr int64_t gates_of(Cell cell) {
  return cell == Cell::kLstm ? 4 : cell == Cell::kGru ? 3 : 1;
}
// What the backward pass needs.
constexpr int64_t notes_of(Cell cell) {
  return cell == Cell::kLstm ? 6 : cell == Cell::kGru ? 4 : 1;
}

}  // namespace instep
