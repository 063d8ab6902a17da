#include "instep/hlo/syntax.h"

#include <algorithm>
#include <bit>
#include <iomanip>
#include <ranges>

#include "instep/hlo/custom_call.h"

namespace instep::hlo {
namespace {

std::string hexadecimal(uint64_t bits, int64_t bytes) {
  return text("0x", std::hex, std::uppercase, std::setfill('0'),
              std::setw(static_cast<int>(2 * bytes)), bits);
}

struct Spell {
  std::string operator()(int64_t value) const { return i64_attribute(value); }
  std::string operator()(const std::vector<int64_t>& values) const {
    return array_attribute(values);
  }
  // The words may be a user's, such as a module's name.
  std::string operator()(const std::string& words) const {
    std::string escaped;
    for (const char letter : words) {
      const bool is_plain = letter >= ' ' && letter <= '~' && letter != '"' && letter != '\\';
      escaped += is_plain ? std::string(1, letter)
                          : text('\\', std::hex, std::setfill('0'), std::setw(2),
                                 int{static_cast<uint8_t>(letter)});
    }
    return text('"', escaped, '"');
  }
  std::string operator()(double value) const {
    return hexadecimal(std::bit_cast<uint64_t>(value), sizeof(value)) + " : f64";
  }
};

std::string spell(std::span<const Attributes::value_type> attributes) {
  return join(attributes, ", ", [](const auto& each) {
    if (each.first.empty()) return std::get<std::string>(each.second);
    return each.first + " = " + std::visit(Spell{}, each.second);
  });
}

std::string spell_constant(const Type& type, int64_t bits) {
  std::string digits = is_signed(type.dtype) ? text(bits) : text(static_cast<uint64_t>(bits));
  if (is_float(type.dtype)) digits = hexadecimal(bits, byte_size(type.dtype));
  if (type.dtype == DType::kBool) digits = bits != 0 ? "true" : "false";
  return text("value = dense<", digits, "> : ", type);
}

std::string spell_gather(Type x, const Type& indices, const Type& picked) {
  const std::string indexed = join(dim_range(0, indices.shape.back()));
  std::fill_n(x.shape.begin(), indices.shape.back(), 1);
  return text("dimension_numbers = #stablehlo.gather<offset_dims = [",
              join(dim_range(indices.rank() - 1, picked.rank())), "], collapsed_slice_dims = [",
              indexed, "], start_index_map = [", indexed,
              "], index_vector_dim = ", indices.rank() - 1,
              ">, slice_sizes = ", array_attribute(x.shape));
}

std::string spell_scatter(const Type& indices, const Type& updates) {
  const std::string indexed = join(dim_range(0, indices.shape.back()));
  return text("scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = [",
              join(dim_range(indices.rank() - 1, updates.rank())), "], inserted_window_dims = [",
              indexed, "], scatter_dims_to_operand_dims = [", indexed,
              "], index_vector_dim = ", indices.rank() - 1, ">");
}

std::string name_of(int value) { return "%v" + std::to_string(value); }

class Speller {
 public:
  explicit Speller(const std::vector<Type>& types) : types_(types) {}

  std::string definition(const Block& body) const {
    return text("(", declarations_of(body.arguments), ") -> (", types_of(body.results), ") {\n",
                lines_of(body, "func.return"), "}\n");
  }

 private:
  static std::string names_of(const std::vector<int>& values) {
    return join(values, ", ", name_of);
  }

  std::string types_of(const std::vector<int>& values) const {
    return join(values, ", ", [&](int value) { return text(types_[value]); });
  }

  std::string declarations_of(const std::vector<int>& values) const {
    return join(values, ", ", [&](int value) { return text(name_of(value), ": ", types_[value]); });
  }

  std::string row_major_layouts(const std::vector<int>& values) const {
    return join(values, ", ",
                [&](int value) { return layout_attribute(dim_range(0, types_[value].rank())); });
  }

  std::string spell_custom_call(const Instruction& call) const {
    std::vector<std::string> aliases;
    for (size_t result = 0; result < call.results.size(); ++result) {
      const int64_t operand = call.list("in_place")[result];
      if (operand < 0) continue;
      aliases.push_back(text("#stablehlo.output_operand_alias<output_tuple_indices = [",
                             call.results.size() > 1 ? text(result) : "",
                             "], operand_index = ", operand, ", operand_tuple_indices = []>"));
    }
    return text("call_target_name = \"", call.words("target"),
                "\", api_version = 4 : i32, has_side_effect = ",
                call.integer("has_side_effect") != 0 ? "true" : "false", ", backend_config = {",
                spell(CustomCall::settings_of(call)), "}, operand_layouts = [",
                row_major_layouts(call.operands), "], result_layouts = [",
                row_major_layouts(call.results), "], output_operand_aliases = [", join(aliases),
                "]");
  }

  std::string attributes_of(const Instruction& op) const {
    const bool is_verbatim = op.attributes.size() == 1 && op.attributes[0].first.empty();
    if (is_verbatim || op.results.empty()) return spell(op.attributes);
    const auto operand = [&](size_t i) -> const Type& { return types_[op.operands[i]]; };
    const Type& result = types_[op.results[0]];
    if (op.name == "stablehlo.constant") return spell_constant(result, op.integer("bits"));
    if (op.name == "stablehlo.custom_call") return spell_custom_call(op);
    if (op.name == "stablehlo.gather") return spell_gather(operand(0), operand(1), result);
    if (op.name == "stablehlo.scatter") return spell_scatter(operand(1), operand(2));
    if (op.name == "stablehlo.compare") {
      return text("comparison_direction = #stablehlo<comparison_direction ", op.words("direction"),
                  ">");
    }
    if (op.name == "stablehlo.sort") {
      return text("dimension = ", i64_attribute(op.integer("dimension")), ", is_stable = true");
    }
    if (op.name == "stablehlo.reduce_window") {
      return text("padding = ", matrix_attribute(op.list("padding"), 2), ", ",
                  spell(std::span(op.attributes).subspan(1)));
    }
    return spell(op.attributes);
  }

  std::string spell_seal(const Instruction& seal) const {
    const std::string result = name_of(seal.results[0]);
    const Type& type = types_[seal.results[0]];
    return text("  ", result, "_zeros = stablehlo.broadcast_in_dim ", name_of(seal.operands[1]),
                ", dims = [] : (", types_[seal.operands[1]], ") -> ", type, "\n  ", result,
                " = stablehlo.subtract ", name_of(seal.operands[0]), ", ", result,
                "_zeros : ", type, "\n");
  }

  std::string line_of(const Instruction& op) const {
    if (op.name == "instep.seal") return spell_seal(op);
    const std::string_view name =
        op.name == "instep.vendor_call" ? "stablehlo.custom_call" : op.name;
    std::string line = text("  ", names_of(op.results), op.results.empty() ? "" : " = ", '"', name,
                            "\"(", names_of(op.operands), ")");
    const char* const terminator = name.starts_with("sdy.") ? "sdy.return" : "stablehlo.return";
    const std::string regions = join(op.regions, ", ", [&](const Block& region) {
      return text("{\n^bb0(", declarations_of(region.arguments), "):\n",
                  lines_of(region, terminator), "}");
    });
    if (!regions.empty()) line += " (" + regions + ")";
    if (const std::string attributes = attributes_of(op); !attributes.empty()) {
      line += " {" + attributes + "}";
    }
    return line + text(" : (", types_of(op.operands), ") -> (", types_of(op.results), ")\n");
  }

  std::string lines_of(const Block& block, std::string_view terminator) const {
    return text(join(block.instructions, "", [&](const Instruction& op) { return line_of(op); }),
                "  \"", terminator, "\"(", names_of(block.results), ") : (",
                types_of(block.results), ") -> ()\n");
  }

  const std::vector<Type>& types_;
};

}  // namespace

std::string definition_of(const Function& function) {
  return Speller(function.types).definition(function.body);
}

std::string i64_attribute(int64_t value) { return text(value, " : i64"); }

std::string layout_attribute(const Dims& order) {
  return text("dense<", order.empty() ? "" : "[" + join(std::views::reverse(order)) + "]",
              "> : tensor<", order.size(), "xindex>");
}

std::string array_attribute(std::span<const int64_t> values) {
  return values.empty() ? "array<i64>" : text("array<i64: ", join(values), ">");
}

std::string matrix_attribute(std::span<const int64_t> values, int64_t columns) {
  std::vector<std::string> rows;
  for (int64_t start = 0; start < std::ssize(values); start += columns) {
    rows.push_back(text("[", join(values.subspan(start, columns)), "]"));
  }
  return text("dense<", rows.empty() ? "" : "[" + join(rows) + "]", "> : tensor<", rows.size(), "x",
              columns, "xi64>");
}

}  // namespace instep::hlo
