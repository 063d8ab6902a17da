#pragma once

#include "instep/hlo/builder.h"

namespace instep::hlo {

// Neither function may use a value from outside: put it in the state.
Values while_loop(const Values& state, const std::function<Value(const Values&)>& goes_on,
                  const Builder::Body& body);

// Runs `body` with the i64 indices from 0 to `count`, which is a scalar.
Values for_loop(Value count, Values state,
                const std::function<Values(Value index, const Values& state)>& body);

}  // namespace instep::hlo
