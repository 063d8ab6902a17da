#pragma once

// The calls by which a user says how an array is divided under SPMD.

#include "instep/graph/trace.h"

namespace instep::graph {

// Throws if it is made of manual parts.
void require_markable(const Value& value);
// The same elements, in the shape of `type`, and divided so.
ValuePtr marked(Trace& trace, const ValuePtr& value, const hlo::Type& type,
                const hlo::Sharding* sharding, Line line = nullptr);
// Each device's part of it, as an array of the device's own.
ValuePtr as_manual_parts(Trace& trace, const ValuePtr& whole, const hlo::Sharding* sharding,
                         const hlo::DeviceMesh* mesh, Line line);
ValuePtr as_whole(Trace& trace, const ValuePtr& parts, const hlo::Type& whole,
                  const hlo::Sharding* sharding, const hlo::DeviceMesh* mesh, Line line);

}  // namespace instep::graph
