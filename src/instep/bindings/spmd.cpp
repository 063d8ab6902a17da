#include <set>

#include "instep/advice/partitioning.h"
#include "instep/bindings/bindings.h"
#include "instep/collective/replica.h"
#include "instep/device/marks.h"

namespace instep::bindings {
namespace {

namespace py = pybind11;
using hlo::Sharding;

// As Python has it. Even a whole one has a mesh.
struct MeshSharding {
  MeshSharding(const Sharding* found, int64_t rank, int devices) : sharding(found) {
    mesh =
        found->mesh() ? found->mesh() : hlo::DeviceMesh::of({devices}, hlo::dim_range(0, devices));
    for (int64_t dim = 0; dim < rank; ++dim) axes.push_back(found->axes(dim));
  }
  MeshSharding(const hlo::Shape& grid, const hlo::Shape& devices, std::vector<hlo::Dims> given)
      : axes(std::move(given)) {
    const auto count = std::ssize(devices);
    TORCH_CHECK_VALUE(std::ranges::is_permutation(devices, hlo::dim_range(0, count)) &&
                          hlo::element_count(grid) == count,
                      "A mesh of shape [", instep::join(grid), "] cannot hold the devices [",
                      instep::join(devices), "].");
    std::set<int64_t> used;
    for (const hlo::Dims& own : axes) {
      for (const int64_t axis : own) {
        TORCH_CHECK_VALUE(axis >= 0 && axis < std::ssize(grid) && used.insert(axis).second,
                          "A sharding names the axis ", axis, " twice, or its mesh lacks it.");
      }
    }
    mesh = hlo::DeviceMesh::of(grid, devices);
    sharding = Sharding::on(grid, devices, axes);
  }

  const Sharding* sharding;
  const hlo::DeviceMesh* mesh;
  std::vector<hlo::Dims> axes;
};

int devices_of(const at::Tensor& x) {
  TORCH_CHECK_VALUE(x.is_xla(), "Only a tensor on the xla device has a sharding, and this is on ",
                    x.device(), ". Move it there first.");
  // That also has the hosts compare their programs from now on.
  const int count = collective::Replica::of(x).device().target().partitions;
  TORCH_CHECK(count > 0,
              "Tensors are sharded only in SPMD mode. Call torch_xla.runtime.use_spmd() "
              "before the first use of the device.");
  return count;
}

const Sharding* checked(const at::Tensor& x, const MeshSharding& given) {
  const int count = devices_of(x);
  TORCH_CHECK_VALUE(std::ssize(given.mesh->devices) == count, "The mesh has ",
                    given.mesh->devices.size(), " devices, and the job has ", count, ".");
  TORCH_CHECK_VALUE(std::ssize(given.axes) == x.dim(), "The sharding is for ", given.axes.size(),
                    " dimensions, and the tensor has the shape ", x.sizes(), ".");
  return given.sharding;
}

template <const Sharding* (*kFind)(const at::Tensor&)>
std::optional<MeshSharding> find_sharding(const at::Tensor& x) {
  const int count = devices_of(x);
  const Sharding* found = kFind(x);
  return found ? std::optional(MeshSharding(found, x.dim(), count)) : std::nullopt;
}

py::list describe_partitioning() {
  using py::literals::operator""_a;
  runtime::Engine& engine = device::Device::current().executor().engine();
  py::list programs;
  for (const auto& [program, was_free, runs] : engine.partitioned_programs()) {
    py::list collectives;
    for (const auto& [call, each] : engine.added_collectives(*program)) {
      collectives.append(
          py::make_tuple(each.kind, each.group_size, each.bytes, advice::place_of(*program, call)));
    }
    programs.append(py::dict("line"_a = *program->line_near(program->calls.size() - 1),
                             "runs"_a = runs, "collectives"_a = collectives,
                             "whole_arrays"_a = describe_whole_arrays(*program, engine.target())));
  }
  return programs;
}

}  // namespace

std::vector<std::pair<int64_t, std::string>> describe_whole_arrays(const graph::Program& program,
                                                                   const target::Target& target) {
  std::vector<std::pair<int64_t, std::string>> found;
  if (target.partitions <= 1) return found;
  for (auto& [bytes, description] : advice::large_whole_arrays(program))
    found.emplace_back(bytes, std::move(description));
  return found;
}

void bind_spmd(py::module_& module) {
  py::class_<MeshSharding>(module, "Sharding")
      .def(py::init<hlo::Shape, hlo::Shape, std::vector<hlo::Dims>>())
      .def_property_readonly("mesh_shape", [](const MeshSharding& x) { return x.mesh->sizes; })
      .def_property_readonly("devices", [](const MeshSharding& x) { return x.mesh->devices; })
      .def_readonly("axes", &MeshSharding::axes);
  module.def("mark_sharding", unlocked([](const at::Tensor& x, const MeshSharding& sharding) {
               device::mark_sharding(x, checked(x, sharding));
             }));
  module.def("clear_sharding", unlocked([](const at::Tensor& x) {
               devices_of(x);
               device::clear_sharding(x);
             }));
  module.def("sharding_mark", unlocked(find_sharding<device::sharding_mark>));
  module.def("sharding_of", unlocked(find_sharding<device::sharding_of>));
  module.def("local_parts", unlocked([](const at::Tensor& x) {
               devices_of(x);
               return device::local_parts(x);
             }));
  module.def("load_parts", unlocked([](const at::Tensor& x, const MeshSharding& sharding,
                                       std::vector<at::Tensor> parts) {
               device::load_parts(x, checked(x, sharding), std::move(parts));
             }));
  module.def("to_manual", unlocked([](const at::Tensor& x, const MeshSharding& given) {
               const Sharding* sharding = checked(x, given);
               return devices_of(x) > 1 ? device::to_manual(x, sharding, given.mesh)
                                        : x.detach().clone();
             }));
  module.def("from_manual",
             unlocked([](const at::Tensor& x, const MeshSharding& given, const hlo::Shape& shape) {
               const Sharding* sharding = checked(x, given);
               return devices_of(x) > 1 ? device::from_manual(x, sharding, given.mesh, shape)
                                        : x.detach().reshape(shape).clone();
             }));
  module.def("describe_partitioning", torch::wrap_pybind_function(describe_partitioning));
}

}  // namespace instep::bindings
