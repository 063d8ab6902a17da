#include <pybind11/functional.h>

#include "instep/bindings/bindings.h"
#include "instep/device/storage.h"
#include "instep/parallel/activations/split.h"
#include "instep/parallel/layers.h"
#include "instep/parallel/norm.h"
#include "instep/parallel/partial_gradients.h"
#include "instep/parallel/regions.h"

namespace instep::bindings {

void bind_tensor_parallelism(pybind11::module_& module) {
  using parallel::Tokens;
  pybind11::enum_<Tokens>(module, "Tokens")
      .value("ALL", Tokens::kAll)
      .value("DIVIDED", Tokens::kDivided);
  module.def("copy_to_region", unlocked(parallel::copy_to_region));
  module.def("reduce_from_region", unlocked(parallel::reduce_from_region));
  module.def("scatter_to_region", unlocked(parallel::scatter_to_region));
  module.def("gather_from_region", unlocked(parallel::gather_from_region));
  module.def("as_whole_features", unlocked(parallel::as_whole_features));
  module.def("own_features", unlocked(parallel::own_features));
  module.def("join_parts", unlocked(device::join));
  module.def("join_outputs", unlocked(parallel::join_outputs));
  module.def("summed", unlocked(parallel::summed));
  module.def("mark_own_part", unlocked(parallel::mark_own_part));
  module.def("leaving_region", unlocked(parallel::leaving_region));
  module.def("recognize_shards_by", parallel::recognize_shards_by);
  module.def("draw_apart", unlocked(parallel::draw_apart));
  module.def("column_linear", unlocked(parallel::column_linear));
  module.def("row_linear", unlocked(parallel::row_linear));
  module.def("gather_features", unlocked(parallel::gather_features));
  module.def("vocabulary_embedding", unlocked(parallel::vocabulary_embedding));
  module.def("vocabulary_cross_entropy", unlocked(parallel::vocabulary_cross_entropy));
  module.def("total_norm", unlocked(parallel::total_norm));
}

}  // namespace instep::bindings
