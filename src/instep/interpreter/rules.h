#pragma once

#include "instep/interpreter/planner.h"

namespace instep::interpreter {

// Plans one op, which has a result that is not empty.
using Rule = Terms(Planner& planner, const hlo::Instruction& op, const Terms& operands);

// Any op without a rule of its own is taken to be elementwise.
Rule* rule_for(std::string_view op);
bool has_own_rule(std::string_view op);
// Whether IEEE 754 says how this op on floats is rounded.
bool rounds(std::string_view op);
// The op of a region that just applies one to its two arguments, or else nothing.
std::string_view lone_op_of(const hlo::Block& region);
// Whether a region just returns its second argument.
bool replaces(const hlo::Block& region);

namespace rules {

// movement.cpp
Rule iota, reshape, transpose, reverse, broadcast, bitcast, slice, dynamic_slice,
    dynamic_update_slice, concatenate, pad;
// reduction.cpp
Rule reduce, reduce_window;
// indexing.cpp
Rule gather, scatter, sort;
// calls.cpp
Rule custom_call, while_loop;

// Negative padding removes elements.
View padded(Planner& planner, Term* x, Term* fill, const hlo::Shape& low,
            const hlo::Shape& interior, const hlo::Shape& shape);

}  // namespace rules

}  // namespace instep::interpreter
