#pragma once

#include <optional>

#include "instep/device/storage.h"
#include "instep/lower/arguments.h"

namespace instep::device {

graph::Descent descent_of(const lower::Arguments& arguments, const lower::Plan& plan);

// Of a tensor's whole storage. One on the host counts as this replica's own.
graph::Lineage lineage_of(const at::Tensor& tensor);
// For a tensor that a collective has just filled.
void set_lineage(const at::Tensor& tensor, const graph::Lineage& lineage);

}  // namespace instep::device
