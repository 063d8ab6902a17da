#pragma once

#include <string_view>

#include "instep/pjrt/plugin.h"

namespace instep::pjrt {

// Adds an XLA_FFI_Handler to those that programs may call on the CPU platform. Meant for static
// initializers, hence the result.
bool declare_handler(std::string_view target, void* handler);

// Hands the declared handlers to the CPU plugin. Later calls do nothing.
void register_handlers(const Plugin& plugin);

}  // namespace instep::pjrt
