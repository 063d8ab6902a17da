// Where a compiled program calls the interpreter. interpreter/fragments.cpp emits this call.

#include "instep/cpu/handler.h"
#include "instep/interpreter/fragments.h"

namespace instep::cpu {
namespace {

// The last result is the routine's scratch memory.
void interpret(const Invocation& call) {
  c10::SmallVector<void*, 12> addresses;
  for (size_t i = 0; i < call.operand_count(); ++i) addresses.push_back(call.operand(i).data);
  for (size_t i = 0; i < call.result_count(); ++i) addresses.push_back(call.result(i).data);
  void* const scratch = addresses.pop_back_val();
  interpreter::routine_named(call.attribute<int64_t>("name")).run(addresses, scratch, call.pool());
}

INSTEP_CPU_HANDLER("interpret", interpret);

}  // namespace
}  // namespace instep::cpu
