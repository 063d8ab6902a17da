#pragma once

// The door through which compiled programs call C++ on the CPU platform.

#include <functional>
#include <span>
#include <string_view>

#include <xla/ffi/api/ffi.h>

#include "instep/cpu/parallel_for.h"
#include "instep/hlo/type.h"

namespace instep::cpu {

// One call from a program.
class Invocation {
 public:
  Invocation(xla::ffi::ThreadPool pool, xla::ffi::RemainingArgs operands,
             xla::ffi::RemainingRets results, xla::ffi::Dictionary attributes)
      : pool_(pool), operands_(operands), results_(results), attributes_(attributes) {}

  size_t operand_count() const { return operands_.size(); }
  size_t result_count() const { return results_.size(); }
  xla::ffi::AnyBuffer operand(size_t i) const { return *operands_.get<xla::ffi::AnyBuffer>(i); }
  xla::ffi::AnyBuffer result(size_t i) const { return **results_.get<xla::ffi::AnyBuffer>(i); }

  template <class T>
  T attribute(std::string_view name) const {
    auto found = attributes_.get<T>(name);
    hlo::require(found.has_value(), "no attribute ", name);
    return *found;
  }
  std::span<const int64_t> array(std::string_view name) const;

  // Splits [0, count) into one range for each core, none shorter than `grain`, and runs them on
  // XLA's own threads. A second pool, such as OpenMP's, would fight those for the cores.
  void parallel_for(int64_t count, int64_t grain, const Work& work) const;
  ParallelFor threads() const { return std::bind_front(&Invocation::parallel_for, this); }

 private:
  mutable xla::ffi::ThreadPool pool_;
  xla::ffi::RemainingArgs operands_;
  xla::ffi::RemainingRets results_;
  xla::ffi::Dictionary attributes_;
};

hlo::DType dtype_of(const xla::ffi::AnyBuffer& buffer);

// Runs `function`, and turns its exceptions into the program's failure.
XLA_FFI_Error* invoke(XLA_FFI_CallFrame* frame, void (*function)(const Invocation&));
bool declare(std::string_view target, XLA_FFI_Handler* handler);

#define INSTEP_CPU_HANDLER(name, function)                                                     \
  [[maybe_unused]] const bool declared_##function =                                            \
      ::instep::cpu::declare("instep." name, [](XLA_FFI_CallFrame* frame) {                    \
        return ::instep::cpu::invoke(frame, [](const Invocation& call) { function({call}); }); \
      })

}  // namespace instep::cpu
