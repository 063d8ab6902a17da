#include "instep/bindings/bindings.h"
#include "instep/device/backward.h"
#include "instep/device/block.h"

namespace instep::bindings {

namespace py = pybind11;
using device::Block;
using device::BlockRecorder;

void bind_blocks(py::module_& module) {
  py::class_<Block>(module, "Block")
      .def_static("signature_of", torch::wrap_pybind_function([](const Block::Tensors& inputs) {
                    const Key key = Block::signature_of(inputs);
                    return py::bytes(reinterpret_cast<const char*>(key.data()),
                                     key.size() * sizeof(int64_t));
                  }))
      .def("append", unlocked([](const Block& block, const Block::Tensors& inputs) {
             return block.append(inputs);
           }));
  py::class_<BlockRecorder>(module, "BlockRecorder")
      .def(py::init<Block::Tensors>())
      .def("give_up", &BlockRecorder::give_up)
      .def("finish", &BlockRecorder::finish);
  module.def("end_previous_micro_batch",
             unlocked([] { device::end_previous_micro_batch(device::Device::current()); }));
}

}  // namespace instep::bindings
