#include "instep/lower/lowering.h"

#include <algorithm>

namespace instep::lower {
namespace {

auto& registry() {
  static auto* declared = new std::vector<std::pair<std::string, Lowering>>;
  return *declared;
}

}  // namespace

const std::vector<std::pair<std::string, Lowering>>& lowerings() { return registry(); }

bool declare(std::string name, Lowering lowering) {
  if (name.find("::") == std::string::npos) name = "aten::" + name;
  registry().emplace_back(std::move(name), std::move(lowering));
  return true;
}

int64_t wrap_dim(int64_t dim, int64_t rank) {
  rank = std::max<int64_t>(rank, 1);
  require(dim >= -rank && dim < rank, "no dimension ", dim, " in rank ", rank);
  return dim < 0 ? dim + rank : dim;
}

Value widened(Value x) { return x ? convert(x, arithmetic_dtype(x.dtype())) : x; }

void require_float(Value x) { require(is_float(x.dtype()), "expected floats, got ", x.type()); }

void require_same_dtype(const Values& values) {
  for (const Value value : values) {
    require(!value || value.dtype() == values[0].dtype(), "the dtypes differ");
  }
}

}  // namespace instep::lower
