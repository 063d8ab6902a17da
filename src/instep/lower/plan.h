#pragma once

#include <cmath>
#include <limits>
#include <optional>
#include <vector>

#include <c10/core/ScalarType.h>

#include "instep/graph/fragment.h"
#include "instep/graph/lineage.h"

namespace instep::lower {

// Where a tensor argument lies, as far as a plan depends on it.
struct Placement {
  // The array that its storage holds. Nothing if that was never written.
  std::optional<hlo::Type> content;
  int64_t storage_bytes = 0;
  // The first tensor argument that has the same storage.
  int first_alias = 0;
  // Whether its offset is an input of the program.
  bool offset_moves = false;
  // Whether what is written to it is never narrowed.
  bool is_exact = false;
};

// Where a number may lie.
struct Range {
  double low = -std::numeric_limits<double>::infinity();
  double high = std::numeric_limits<double>::infinity();
  bool has_non_finite = false;

  bool admits(double x) const {
    return (low <= x && x <= high) || (has_non_finite && !std::isfinite(x));
  }
};

// Where indices must lie.
struct Bounds {
  int64_t low;
  int64_t end;
  // One more that may stand among them.
  std::optional<int64_t> ignored;
  // Follows "<op>: index 12 " in the error.
  std::string complaint;

  bool admits(int64_t index) const { return (low <= index && index < end) || index == ignored; }
};

// How to record an op with one signature.
struct Plan {
  struct NumberSource {
    enum class Kind : uint8_t { kArgument, kOffset, kRandomKey, kRandomCounter };
    Kind kind;
    // Of the number or the tensor.
    int index = 0;
    // The plan does not hold for an argument outside these.
    Range range;
  };

  // A tensor that the op returns.
  struct Output {
    enum class Kind : uint8_t { kUndefined, kNew, kArgument };
    Kind kind = Kind::kUndefined;
    // Of the fragment's result (-1 if it has no elements), or of the tensor argument.
    int index = -1;
    c10::ScalarType dtype = c10::ScalarType::Undefined;
    hlo::Shape sizes;
    hlo::Shape strides;
  };

  // A storage that gets new content.
  struct Write {
    int tensor;
    int result;
  };

  // Null if there is nothing to compute.
  graph::FragmentPtr fragment;
  // For each of its array parameters, a tensor whose storage it is.
  std::vector<int> arrays;
  std::vector<NumberSource> numbers;
  std::vector<Output> outputs;
  std::vector<Write> writes;
  // The tensors that the op writes to.
  std::vector<int> written;
  // The tensors that hold indices.
  std::vector<std::pair<int, Bounds>> bounds;
  bool is_random = false;
  graph::Descent descent;
  // The size of its largest output, if all are integers that any processor computes alike.
  std::optional<int64_t> exact_bytes;
};

}  // namespace instep::lower
