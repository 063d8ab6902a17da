#include "instep/lower/library_call.h"

#include <bit>

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "instep/hlo/type.h"

namespace instep::lower {
namespace {

// Each is followed by a count, and that many words.
enum class Code : uint8_t { kNone, kTensor, kBool, kInt, kDouble, kString, kBools };

}  // namespace

std::vector<int64_t> encode_arguments(std::span<const c10::IValue> arguments) {
  std::vector<int64_t> code;
  const auto add = [&](Code tag, const auto& words) {
    code.insert(code.end(), {static_cast<int64_t>(tag), std::ssize(words)});
    code.insert(code.end(), words.begin(), words.end());
  };
  using Words = std::vector<int64_t>;
  for (const c10::IValue& value : arguments) {
    if (value.isBool()) {
      add(Code::kBool, Words{value.toBool() ? 1 : 0});
    } else if (value.isInt()) {
      add(Code::kInt, Words{value.toInt()});
    } else if (value.isDouble()) {
      add(Code::kDouble, Words{std::bit_cast<int64_t>(value.toDouble())});
    } else if (value.isString()) {
      add(Code::kString, value.toStringRef());
    } else if (value.isBoolList()) {
      add(Code::kBools, value.toBoolList().vec());
    } else {
      hlo::require(value.isTensor() || value.isNone(), "an argument of ", value.tagKind());
      add(value.isTensor() ? Code::kTensor : Code::kNone, Words{});
    }
  }
  return code;
}

torch::jit::Stack decode_arguments(std::span<const int64_t> code,
                                   std::span<const at::Tensor> tensors) {
  torch::jit::Stack stack;
  for (auto tensor = tensors.begin(); !code.empty(); code = code.subspan(2 + code[1])) {
    const auto words = code.subspan(2, code[1]);
    const auto tag = static_cast<Code>(code[0]);
    c10::IValue& value = stack.emplace_back();
    if (tag == Code::kTensor) value = *tensor++;
    if (tag == Code::kBool) value = words[0] != 0;
    if (tag == Code::kInt) value = words[0];
    if (tag == Code::kDouble) value = std::bit_cast<double>(words[0]);
    if (tag == Code::kString) value = std::string(words.begin(), words.end());
    if (tag == Code::kBools) value = std::vector<bool>(words.begin(), words.end());
  }
  return stack;
}

void call_on_cpu(const std::string& op, const std::string& overload, torch::jit::Stack& stack) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  c10::Dispatcher::singleton()
      .findSchemaOrThrow(op.c_str(), overload.c_str())
      .redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
}

}  // namespace instep::lower
