#include <pybind11/functional.h>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "instep/advice/advisor.h"
#include "instep/bindings/bindings.h"
#include "instep/collective/backend.h"
#include "instep/collective/ops.h"
#include "instep/collective/run.h"
#include "instep/parallel/gradient_reducer.h"
#include "instep/parallel/stand_ins.h"
#include "instep/parallel/statistics.h"
#include "instep/transport/rendezvous.h"

namespace instep::bindings {
namespace {

namespace py = pybind11;
using collective::Group;
using collective::Replica;
using collective::Tensors;
using Optional = std::optional<at::Tensor>;

void join(const c10::intrusive_ptr<c10d::Store>& store, int ordinal, int size,
          const std::string& node, const std::string& version,
          const std::function<c10::intrusive_ptr<c10d::Backend>()>& connect_hosts) {
  // Replicas that are threads have no other hosts to connect to.
  Replica::current().join(transport::join_peers(*store, {ordinal, size, node, version,
                                                         connect_hosts, rehearsal_cast()}),
                          /*shares_client=*/!connect_hosts);
}

void bind_replicas(py::module_& module) {
  module.def("timeout", torch::wrap_pybind_function(
                            [] { return transport::timeout_from_environment().count(); }));
  module.def("join", unlocked(join));
  module.def("has_joined", [] { return Replica::current().has_peers(); });
  module.def("ordinal", [] { return Replica::current().ordinal(); });
  module.def("world_size", [] { return Replica::current().size(); });
  module.def("job_number", [] { return Replica::current().job_number(); });
  module.def("next_serial", [] { return Replica::current().next_serial(); });
  module.def("set_team", unlocked([](const Group& team) { Replica::current().set_team(team); }));
  module.def("mark_stand_in", unlocked(parallel::mark_stand_in));
  module.def("stand_in_behind", unlocked(parallel::stand_in_behind));
  module.def("finish", unlocked([] { Replica::current().finish(); }));
  module.def("abandon", unlocked([](c10::DeviceIndex index, const std::string& reason) {
               Replica::at(index).abandon(reason);
             }));
  module.def("differences", torch::wrap_pybind_function([] {
               return Replica::current().device().executor().advisor().differences();
             }));
  module.def("make_backend", unlocked(collective::make_backend));
}

void bind_data_parallelism(py::module_& module) {
  using parallel::GradientReducer;
  py::class_<GradientReducer, std::shared_ptr<GradientReducer>>(module, "GradientReducer")
      .def(py::init<Group, bool>())
      .def("add", torch::wrap_pybind_function([](GradientReducer& self, const Tensors& parameters) {
             self.add(parameters);
           }))
      .def("clear", &GradientReducer::clear)
      .def("note_changed_alike", torch::wrap_pybind_function([](const GradientReducer& self) {
             self.note_changed_alike();
           }))
      .def("__call__",
           [](GradientReducer& self, py::handle /*parameter*/) { self.note_gradient(); })
      .def("reduce", unlocked([](GradientReducer& self) { self.reduce(); }))
      .def("has_local_gradients", &GradientReducer::has_local_gradients)
      .def("is_paused", &GradientReducer::is_paused)
      .def("pause", &GradientReducer::pause);
  module.def("average_statistics", unlocked(parallel::average_statistics));
  module.def("global_mean", unlocked(parallel::global_mean));
  module.def(
      "batch_norm", unlocked([](const at::Tensor& x, const Optional& weight, const Optional& bias,
                                const Optional& mean, const Optional& variance, double momentum,
                                double epsilon, const Group& group) {
        const auto or_undefined = [](const Optional& tensor) {
          return tensor.value_or(at::Tensor());
        };
        return parallel::batch_norm(
            x,
            {or_undefined(weight), or_undefined(bias), or_undefined(mean), or_undefined(variance)},
            momentum, epsilon, group);
      }));
}

}  // namespace

void bind_collectives(py::module_& module) {
  bind_replicas(module);
  module.def("barrier", unlocked(collective::barrier));
  module.def("all_reduce",
             unlocked([](const Tensors& inputs, const std::string& op, const Group& group) {
               return collective::all_reduce(inputs, collective::parse_reduce(op), group);
             }));
  module.def("reduce_scatter", unlocked([](const Tensors& inputs, int64_t dim,
                                           const std::string& op, const Group& group) {
               return collective::reduce_scatter(inputs, dim, collective::parse_reduce(op), group);
             }));
  module.def("all_gather", unlocked(collective::all_gather));
  module.def("all_to_all", unlocked(collective::all_to_all));
  module.def("broadcast", unlocked(collective::broadcast));
  module.def("permute", unlocked(collective::permute));
  bind_data_parallelism(module);
}

}  // namespace instep::bindings
