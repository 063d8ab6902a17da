#include "instep/parallel/sharded_state.h"

#include "instep/bindings/bindings.h"

namespace instep::bindings {

void bind_sharded_state(pybind11::module_& module) {
  namespace py = pybind11;
  using collective::Tensors;
  using parallel::SavedTensor;
  using parallel::ShardedState;

  py::class_<SavedTensor>(module, "SavedTensor")
      .def("is_parameter", &SavedTensor::is_parameter)
      .def("unpack", unlocked([](const SavedTensor& self) { return self.unpack(); }));
  py::class_<ShardedState, std::shared_ptr<ShardedState>>(module, "ShardedState")
      .def(py::init([](const std::vector<std::pair<int64_t, int64_t>>& pairs,
                       const collective::Group& group, bool keeps_whole) {
        std::vector<parallel::Cut> cuts;
        cuts.reserve(pairs.size());
        for (const auto& [dim, length] : pairs) cuts.push_back({dim, length});
        return std::make_shared<ShardedState>(cuts, group, keeps_whole);
      }))
      .def("enter", unlocked([](ShardedState& self, const std::string& name,
                                const ShardedState::Places& places, const Tensors& shards,
                                const std::optional<at::Tensor>& input) {
             return self.enter(name, places, shards, input.value_or(at::Tensor()));
           }))
      .def("leave", &ShardedState::leave)
      .def("pack", &ShardedState::pack)
      .def("refresh",
           unlocked([](ShardedState& self, const Tensors& shards) { self.refresh(shards); }))
      .def("keep_whole",
           unlocked([](ShardedState& self, int64_t place, const at::Tensor& shard,
                       const at::Tensor& whole) { self.keep_whole(place, shard, whole); }))
      .def("pause", &ShardedState::pause)
      .def("is_paused", &ShardedState::is_paused)
      .def("has_local_gradients", &ShardedState::has_local_gradients)
      .def("gather", unlocked([](const ShardedState& self, const std::string& name,
                                 const ShardedState::Places& places, const Tensors& shards) {
             return self.bundle(name, places).gather(shards, {});
           }))
      .def("scatter", unlocked([](const ShardedState& self, const std::string& name,
                                  const ShardedState::Places& places, const Tensors& grads,
                                  const Tensors& shards) {
             return self.bundle(name, places).scatter(grads, shards);
           }))
      .def("take_deferred", unlocked([](ShardedState& self, const Tensors& shards) {
             return self.take_deferred(shards);
           }));
}

}  // namespace instep::bindings
