#include "instep/hlo/function.h"

#include <algorithm>

namespace instep::hlo {
namespace {

// Every list starts with its length, so no two functions give the same bytes.
class Encoder {
 public:
  explicit Encoder(const std::vector<Type>& types) : types_(types) {}

  void add(const Block& block) {
    add_defined(block.arguments);
    add(block.instructions.size());
    for (const Instruction& instruction : block.instructions) add(instruction);
    add(block.results);
  }

  std::string bytes;

 private:
  template <class T>
  void add(const T& item) {
    if constexpr (std::is_arithmetic_v<T> || std::is_enum_v<T>) {
      bytes.append(reinterpret_cast<const char*>(&item), sizeof(item));
    } else {
      add(static_cast<uint32_t>(item.size()));
      bytes.append(reinterpret_cast<const char*>(item.data()), item.size() * sizeof(item[0]));
    }
  }

  void add_defined(const std::vector<int>& values) {
    add(values);
    for (const int value : values) {
      add(types_[value].dtype);
      add(types_[value].shape);
    }
  }

  void add(const Instruction& instruction) {
    add(instruction.name);
    add(instruction.operands);
    add_defined(instruction.results);
    add(static_cast<uint8_t>(instruction.attributes.size()));
    for (const auto& [key, attribute] : instruction.attributes) {
      add(key);
      add(static_cast<uint8_t>(attribute.index()));
      std::visit([this](const auto& held) { add(held); }, attribute);
    }
    if (!instruction.rule.empty()) add(instruction.rule);
    for (const Block& region : instruction.regions) add(region);
  }

  const std::vector<Type>& types_;
};

}  // namespace

const Attribute& Instruction::attribute(std::string_view key) const {
  const auto found = std::ranges::find(attributes, key, &Attributes::value_type::first);
  require(found != attributes.end(), name, " has no attribute ", key);
  return found->second;
}

std::string Function::identity() const {
  Encoder encoder(types);
  encoder.add(body);
  return std::move(encoder.bytes);
}

}  // namespace instep::hlo
