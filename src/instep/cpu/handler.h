#pragma once

// The door through which programs call C++ on the CPU platform, compiled or not.

#include <string_view>

#include <xla/ffi/api/c_api.h>

#include "instep/interpreter/invocation.h"
#include "instep/pjrt/ffi.h"

namespace instep::cpu {

using interpreter::Buffer;
using interpreter::Invocation;

// Runs `handler`, and turns its exceptions into the program's failure.
XLA_FFI_Error* invoke(XLA_FFI_CallFrame* frame, interpreter::Handler handler);

template <interpreter::Handler kHandler>
bool declare(std::string_view target) {
  interpreter::declare_handler(target, kHandler);
  XLA_FFI_Handler* const door = [](XLA_FFI_CallFrame* frame) { return invoke(frame, kHandler); };
  return pjrt::declare_handler(target, reinterpret_cast<void*>(door));
}

#define INSTEP_CPU_HANDLER(name, function)                           \
  void handle_##function(const Invocation& call) { function(call); } \
  [[maybe_unused]] const bool declared_##function = declare<handle_##function>("instep." name)

}  // namespace instep::cpu
