#include "instep/graph/printer.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <unordered_map>

namespace instep::graph {
namespace {

using hlo::DType;
using hlo::Type;

constexpr std::string_view kCallLocation = "call ";

std::string first_name(int64_t array) { return "%a" + std::to_string(array); }

// Users' file names go into comments, which a line break would end.
std::string printable(std::string words) {
  std::ranges::replace_if(words, [](unsigned char c) { return std::iscntrl(c) != 0; }, '?');
  return words;
}

class Printer {
 public:
  Printer(const Program& program, Define define)
      : program_(program), define_(define), arrays_(program.inputs) {}

  std::string module(const Printing& options) {
    const Barriers& barriers = options.barriers;
    for (size_t buffer = 0; buffer < kNumberDTypes.size(); ++buffer) {
      if (program_.number_counts[buffer] > 0 && reserved_places(buffer) > 0) {
        zeros_[buffer] = next_number(buffer);
        if (options.hides_zeros) continue;
        const Type scalar{.dtype = kNumberDTypes[buffer]};
        zeros_[buffer] =
            emit("stablehlo.constant", {}, text("{value = dense<0.0> : ", scalar, "}"), {}, scalar);
      }
    }
    if (program_.has_effects) {
      token_ = fresh_name();
      body_ += text("  ", token_, " = stablehlo.create_token : !stablehlo.token\n");
    }
    for (size_t i = 0; i < program_.calls.size(); ++i) {
      if (const Line line = program_.lines[i]; options.has_lines && line)
        body_ += "  // " + printable(*line) + "\n";
      call(i);
      if (i < barriers.size() && !barriers[i].empty()) barrier(barriers[i]);
    }
    std::vector<std::string> names;
    std::vector<Type> types;
    std::vector<std::string> results;
    for (const Program::Output& output : program_.outputs) {
      names.push_back(array_name(output.array));
      results.push_back(declared(types.emplace_back(arrays_[output.array]), output.array, {}));
    }
    if (program_.check_count > 0) {
      results.push_back(text(types.emplace_back(Type{DType::kI64, {std::ssize(verdicts_)}})));
      names.push_back(emit("stablehlo.concatenate", verdicts_, "{dimension = 0 : i64}",
                           std::vector(verdicts_.size(), Type{DType::kI64, {1}}), types.back()));
    }
    return text("module @step {\n", functions_, "func.func public @main(", parameters(), ") -> (",
                join(results), ") {\n", body_, "  \"func.return\"(", join(names), ") : (",
                join(types), ") -> ()\n}\n}\n");
  }

 private:
  std::string fresh_name() { return "%t" + std::to_string(temporaries_++); }

  std::string array_name(int64_t array) const {
    const auto found = renamed_.find(array);
    return found != renamed_.end() ? found->second : first_name(array);
  }

  void barrier(const std::vector<int>& arrays) {
    const std::string operands = join(arrays, ", ", [&](int i) { return array_name(i); });
    const std::string types = join(arrays, ", ", [&](int i) { return text(arrays_[i]); });
    const std::string results =
        join(arrays, ", ", [&](int i) { return renamed_[i] = fresh_name(); });
    body_ +=
        text("  ", results, " = stablehlo.optimization_barrier ", operands, " : ", types, "\n");
  }

  Type number_buffer(size_t buffer) const {
    return {kNumberDTypes[buffer], {program_.number_counts[buffer]}};
  }

  // The type of a parameter or a result of the module, with its attributes.
  std::string declared(const Type& type, int64_t array, std::vector<std::string> attributes) const {
    if (!program_.shardings.empty()) {
      attributes.push_back(text("sdy.sharding = #sdy.sharding<",
                                program_.shardings[array]
                                    ->renumbered(hlo::inverse(program_.devices))
                                    ->syntax(type.rank()),
                                ">"));
    }
    return text(type, attributes.empty() ? "" : " {" + join(attributes) + "}");
  }

  std::string parameters() const {
    std::vector<std::vector<std::string>> attributes(program_.inputs.size());
    for (size_t i = 0; i < program_.outputs.size(); ++i) {
      const int donor = program_.outputs[i].donor;
      if (donor >= 0) attributes[donor].push_back(text("tf.aliasing_output = ", i, " : i32"));
    }
    std::vector<std::string> declarations;
    for (int64_t i = 0; i < std::ssize(program_.inputs); ++i) {
      declarations.push_back(
          text(first_name(i), ": ", declared(program_.inputs[i], i, attributes[i])));
    }
    for (size_t buffer = 0; buffer < kNumberDTypes.size(); ++buffer) {
      if (program_.number_counts[buffer] == 0) continue;
      declarations.push_back(text("%numbers", buffer, ": ", number_buffer(buffer)));
    }
    return join(declarations);
  }

  std::string emit(std::string_view op, const std::vector<std::string>& operands,
                   std::string_view attributes, const std::vector<Type>& types,
                   const Type& result) {
    std::string name = fresh_name();
    body_ += text("  ", name, " = \"", op, "\"(", join(operands), ") ", attributes, " : (",
                  join(types), ") -> ", result, "\n");
    return name;
  }

  std::string next_number(size_t buffer) {
    const int64_t place = numbers_taken_[buffer]++;
    const Type one{kNumberDTypes[buffer], {1}};
    const std::string sliced =
        emit("stablehlo.slice", {text("%numbers", buffer)},
             text("{start_indices = array<i64: ", place,
                  ">, limit_indices = array<i64: ", place + 1, ">, strides = array<i64: 1>}"),
             {number_buffer(buffer)}, one);
    return emit("stablehlo.reshape", {sliced}, "", {one}, {.dtype = one.dtype});
  }

  const std::string& function_for(const FragmentPtr& fragment) {
    const auto [entry, is_new] = function_names_.try_emplace(fragment->id);
    if (is_new) {
      std::string name = fragment->op;
      std::ranges::replace_if(name, [](unsigned char c) { return std::isalnum(c) == 0; }, '_');
      entry->second = text("@", name, "_", function_names_.size());
      functions_ += "func.func private " + entry->second + define_(fragment);
    }
    return entry->second;
  }

  std::string argument(const Parameter& parameter) {
    switch (parameter.kind) {
      case Parameter::Kind::kArray:
        return array_name(program_.wiring[wires_taken_++]);
      case Parameter::Kind::kNumber:
        return next_number(number_buffer_of(parameter.type.dtype));
      case Parameter::Kind::kHiddenZero:
        return zeros_[number_buffer_of(parameter.type.dtype)];
      case Parameter::Kind::kToken:
        break;
    }
    return token_;
  }

  // Stops the program if a check has failed, before a peer gets anything that came of it.
  void guard() {
    const std::vector fresh(verdicts_.begin() + guarded_, verdicts_.end());
    const Type all{DType::kI64, {std::ssize(fresh)}};
    const std::string joined = emit("stablehlo.concatenate", fresh, "{dimension = 0 : i64}",
                                    std::vector(fresh.size(), Type{DType::kI64, {1}}), all);
    token_ = emit("stablehlo.custom_call", {token_, joined},
                  text("{call_target_name = \"instep.guard\", api_version = 4 : i32, ",
                       "has_side_effect = true, backend_config = {first = ", guarded_, " : i64}}"),
                  {hlo::kTokenType, all}, hlo::kTokenType);
    guarded_ = std::ssize(verdicts_);
  }

  void call(size_t number) {
    const FragmentPtr& callee = program_.calls[number];
    const Fragment& fragment = *callee;
    if (fragment.is_guarded() && guarded_ < std::ssize(verdicts_)) guard();
    std::vector<std::string> arguments;
    std::vector<Type> argument_types;
    for (const Parameter& parameter : fragment.parameters) {
      arguments.push_back(argument(parameter));
      argument_types.push_back(parameter.type);
    }
    std::vector<std::string> results;
    std::vector<Type> result_types = fragment.results;
    for (const Type& type : fragment.results) {
      results.push_back(array_name(std::ssize(arrays_)));
      arrays_.push_back(type);
    }
    for (size_t i = 0; i < fragment.checks.size(); ++i) {
      results.push_back(verdicts_.emplace_back(fresh_name()));
      result_types.push_back({DType::kI64, {1}});
    }
    if (fragment.has_effect) {
      results.push_back(token_ = fresh_name());
      result_types.push_back(hlo::kTokenType);
    }
    body_ +=
        text("  ", join(results), " = func.call ", function_for(callee), "(", join(arguments),
             ") : (", join(argument_types), ") -> (", join(result_types), ")",
             program_.shardings.empty() ? "" : text(" loc(\"", kCallLocation, number, "\")"), "\n");
  }

  const Program& program_;
  Define define_;
  std::vector<Type> arrays_;
  std::unordered_map<int64_t, std::string> function_names_;
  // The arrays that have passed a barrier.
  std::unordered_map<int64_t, std::string> renamed_;
  std::string functions_;
  std::string body_;
  std::string token_;
  std::vector<std::string> verdicts_;
  std::array<std::string, kNumberDTypes.size()> zeros_;
  std::array<int64_t, kNumberDTypes.size()> numbers_taken_{};
  int64_t guarded_ = 0;
  size_t wires_taken_ = 0;
  int temporaries_ = 0;
};

}  // namespace

std::string print(const Program& program, Define define, const Printing& options) {
  return Printer(program, define).module(options);
}

std::optional<size_t> call_at(std::string_view location) {
  const size_t start = location.find(kCallLocation);
  if (start == std::string_view::npos) return std::nullopt;
  size_t number = 0;
  std::from_chars(location.begin() + start + kCallLocation.size(), location.end(), number);
  return number;
}

}  // namespace instep::graph
