#pragma once

// A call of one of PyTorch's CPU kernels, as a program's attributes carry it.

#include <span>

#include <ATen/core/stack.h>

namespace instep::lower {

// Tensors leave a mark in their place. Throws RuleError for a kind of argument that has no code.
std::vector<int64_t> encode_arguments(std::span<const c10::IValue> arguments);
torch::jit::Stack decode_arguments(std::span<const int64_t> code,
                                   std::span<const at::Tensor> tensors);

void call_on_cpu(const std::string& op, const std::string& overload, torch::jit::Stack& stack);

}  // namespace instep::lower
