#pragma once

#include <span>
#include <string_view>
#include <variant>

#include <ATen/core/Tensor.h>

#include "instep/hlo/type.h"
#include "instep/interpreter/threads.h"

namespace instep::interpreter {

// A row-major array.
struct Buffer {
  int64_t count() const { return hlo::element_count(shape); }
  int64_t bytes() const { return count() * byte_size(dtype); }

  hlo::DType dtype;
  std::span<const int64_t> shape;
  void* data;
};

// One custom call, from a compiled program or from the interpreter.
class Invocation {
 public:
  Invocation(std::span<const Buffer> operands, std::span<const Buffer> results,
             const Threads& threads)
      : operands_(operands), results_(results), threads_(&threads) {}
  virtual ~Invocation() = default;

  size_t operand_count() const { return operands_.size(); }
  size_t result_count() const { return results_.size(); }
  const Buffer& operand(size_t i) const { return operands_[i]; }
  const Buffer& result(size_t i) const { return results_[i]; }

  template <class T>
  T attribute(std::string_view name) const {
    Setting found = T{};
    hlo::require(find(name, found), "no attribute ", name);
    return std::get<T>(found);
  }
  std::span<const int64_t> array(std::string_view name) const {
    return attribute<std::span<const int64_t>>(name);
  }

  const Threads& pool() const { return *threads_; }
  void parallel_for(int64_t count, int64_t grain, const Work& work) const {
    threads_->parallel_for(count, grain, work);
  }
  ParallelFor threads() const { return std::bind_front(&Threads::parallel_for, threads_); }

 protected:
  using Setting = std::variant<int64_t, double, std::span<const int64_t>, std::string_view>;

 private:
  // `setting` comes with the type that is wanted.
  virtual bool find(std::string_view name, Setting& setting) const = 0;

  std::span<const Buffer> operands_;
  std::span<const Buffer> results_;
  const Threads* threads_;
};

using Handler = void (*)(const Invocation&);

// `target` is a literal.
void declare_handler(std::string_view target, Handler handler);
Handler handler_for(std::string_view target);

// What at::from_blob gives, without its checks of options and devices. Without strides it is
// contiguous.
at::Tensor borrow(void* data, c10::ScalarType dtype, at::IntArrayRef sizes,
                  at::IntArrayRef strides = {});

}  // namespace instep::interpreter
