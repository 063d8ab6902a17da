#include "instep/hlo/loop.h"

#include "instep/hlo/elementwise.h"

namespace instep::hlo {

Values while_loop(const Values& state, const std::function<Value(const Values&)>& goes_on,
                  const Builder::Body& body) {
  Builder& builder = state.at(0).builder();
  const std::vector<Type> types = types_of(state);
  const auto condition = [&](const Values& now) { return Values{goes_on(now)}; };
  const auto step = [&](const Values& now) {
    Values next = body(now);
    require(types_of(next) == types, "a loop changes the types of its state");
    return next;
  };
  return builder.emit("stablehlo.while", state, types, {},
                      {builder.region(types, condition), builder.region(types, step)});
}

Values for_loop(Value count, Values state, const Turn& body, int64_t usual_count) {
  state.insert(state.begin(), {scalar_like(count, 0), count});
  state = while_loop(
      state, [](const Values& now) { return now[0] < now[1]; },
      [&](const Values& now) {
        Values next = body(now[0], {now.begin() + 2, now.end()});
        next.insert(next.begin(), {now[0] + 1, now[1]});
        return next;
      });
  count.builder().weigh(usual_count);
  return {state.begin() + 2, state.end()};
}

Values for_loop(int64_t count, const Values& state, const Turn& body) {
  return for_loop(integer_constant(state.at(0).builder(), DType::kI64, count), state, body, count);
}

}  // namespace instep::hlo
