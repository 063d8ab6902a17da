#pragma once

#include "instep/hlo/builder.h"

namespace instep::hlo {

// Neither function may use a value from outside: put it in the state.
Values while_loop(const Values& state, const std::function<Value(const Values&)>& goes_on,
                  const Builder::Body& body);

using Turn = std::function<Values(Value index, const Values& state)>;

// Runs `body` with the i64 indices from 0 to `count`, which is a scalar.
Values for_loop(Value count, Values state, const Turn& body, int64_t usual_count = 1);
Values for_loop(int64_t count, const Values& state, const Turn& body);

}  // namespace instep::hlo
