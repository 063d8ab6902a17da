#pragma once

#include <array>
#include <span>
#include <string>
#include <vector>

#include "instep/base/host.h"
#include "instep/base/key.h"
#include "instep/graph/fragment.h"

namespace instep::graph {

// A step's numbers travel in one buffer for each of these dtypes that it uses. In those of floats,
// the first place holds the hidden zero.
inline constexpr std::array kNumberDTypes{hlo::DType::kF32, hlo::DType::kF64, hlo::DType::kI64};

size_t number_buffer_of(hlo::DType dtype);
inline int64_t reserved_places(size_t buffer) { return is_float(kNumberDTypes[buffer]) ? 1 : 0; }

// What a step computes, without its data. Arrays are numbered in order: the inputs, then the
// results of each call.
struct Program {
  struct Output {
    int array;
    // The input whose buffer it takes over, or -1.
    int donor;

    bool operator==(const Output&) const = default;
  };

  std::vector<hlo::Type> inputs;
  std::vector<FragmentPtr> calls;
  // For each array parameter of each call, the array that it gets.
  std::vector<int> wiring;
  std::vector<Output> outputs;
  std::array<int64_t, kNumberDTypes.size()> number_counts{};
  size_t check_count = 0;
  // How many of those come before its last effect, so that peers may get what they refuse.
  size_t shared_check_count = 0;
  // The size on a device of the outputs that take over no input.
  int64_t new_output_bytes = 0;
  // How many calls come up to the end of its last backward pass, if it has one.
  size_t backward_end = 0;
  bool has_effects = false;
  // Whether it holds collectives that a party must launch together, in this same program.
  bool is_joint = false;
  // Once it has been partitioned, for each array. Its types are then those that programs hold.
  hlo::Shardings shardings;
  // The device that runs each partition. Empty if all its arrays are whole.
  hlo::Shape devices;
  // The party of a joint one that has been partitioned.
  std::vector<int64_t> hosts;
  // For each call, where the user made it, if that was asked. No part of the fingerprint.
  std::vector<Line> lines;

  // Notes a call, but not its wiring.
  void add(FragmentPtr call, Line line);

  // Whether its devices work together on parts of arrays.
  bool is_divided() const { return !devices.empty(); }

  // That of all its meetings, or its hosts. Empty if it has none.
  std::span<const int64_t> party() const;

  // That of a call, or else of the nearest before it that has one. Never null.
  Line line_near(size_t call) const;

  // Where what follows the backward pass starts, if that is long enough to be compiled apart. Or 0.
  size_t update_start() const;

  // Equal for two programs exactly if their text and their pieces are.
  Key fingerprint() const;
  // A hash of the same, which other processes can compare.
  uint64_t digest() const;
};

}  // namespace instep::graph
