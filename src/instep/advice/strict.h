#pragma once

#include <cstdlib>
#include <string_view>

#include <c10/util/Exception.h>

namespace instep::advice {

// Whether the CPU is to hold a script to an accelerator's rules.
inline bool is_strict_by_environment() {
  const char* given = std::getenv("INSTEP_STRICT");
  const std::string_view value = given ? given : "";
  TORCH_CHECK_VALUE(value.empty() || value == "0" || value == "1", "INSTEP_STRICT is \"", value,
                    "\". Set it to 1 or 0.");
  return value == "1";
}

}  // namespace instep::advice
