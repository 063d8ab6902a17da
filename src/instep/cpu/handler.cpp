#include "instep/cpu/handler.h"

#include <algorithm>

#include <c10/core/InferenceMode.h>
#include <c10/util/SmallVector.h>
#include <xla/ffi/api/ffi.h>

namespace instep::cpu {
namespace {

namespace ffi = xla::ffi;

class CompiledInvocation final : public Invocation {
 public:
  CompiledInvocation(std::span<const Buffer> operands, std::span<const Buffer> results,
                     const interpreter::Threads& threads, ffi::Dictionary attributes)
      : Invocation(operands, results, threads), attributes_(attributes) {}

 private:
  bool find(std::string_view name, Setting& setting) const override {
    return std::visit(
        [&]<class T>(T& wanted) {
          constexpr bool kIsList = std::is_same_v<T, std::span<const int64_t>>;
          auto found =
              attributes_.get<std::conditional_t<kIsList, ffi::Span<const int64_t>, T>>(name);
          if (!found.has_value()) return false;
          if constexpr (kIsList) {
            wanted = {found->begin(), found->size()};
          } else {
            wanted = *found;
          }
          return true;
        },
        setting);
  }

  ffi::Dictionary attributes_;
};

Buffer buffer_from(const ffi::AnyBuffer& buffer) {
  // In the order of hlo::DType.
  static constexpr std::array kTypes{ffi::PRED, ffi::S8,  ffi::S16, ffi::S32,  ffi::S64,
                                     ffi::U8,   ffi::U16, ffi::U32, ffi::U64,  ffi::F16,
                                     ffi::BF16, ffi::F32, ffi::F64, ffi::TOKEN};
  const auto dtype = std::ranges::find(kTypes, buffer.element_type()) - kTypes.begin();
  return {.dtype = static_cast<hlo::DType>(dtype),
          .shape = {buffer.dimensions().begin(), buffer.dimensions().size()},
          .data = buffer.untyped_data()};
}

thread_local interpreter::Handler invoked = nullptr;

ffi::Error dispatch(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                    ffi::Dictionary attributes) {
  try {
    interpreter::keep_libtorch_on_this_thread();
    const c10::InferenceMode no_autograd;
    c10::SmallVector<Buffer, 12> buffers;
    for (size_t i = 0; i < operands.size(); ++i)
      buffers.push_back(buffer_from(*operands.get<ffi::AnyBuffer>(i)));
    for (size_t i = 0; i < results.size(); ++i)
      buffers.push_back(buffer_from(**results.get<ffi::AnyBuffer>(i)));
    const interpreter::Threads threads(
        [&](std::function<void()> task) { pool.Schedule(std::move(task)); });
    const std::span<const Buffer> all = buffers;
    invoked(CompiledInvocation(all.first(operands.size()), all.last(results.size()), threads,
                               attributes));
    return ffi::Error::Success();
  } catch (const c10::Error& error) {
    return ffi::Error::Internal(error.what_without_backtrace());
  } catch (const std::exception& error) {
    return ffi::Error::Internal(error.what());
  }
}

}  // namespace

XLA_FFI_Error* invoke(XLA_FFI_CallFrame* frame, interpreter::Handler handler) {
  // One binding serves every handler.
  static const auto* binding = ffi::Ffi::Bind()
                                   .Ctx<ffi::ThreadPool>()
                                   .RemainingArgs()
                                   .RemainingRets()
                                   .Attrs()
                                   .To(dispatch)
                                   .release();
  invoked = handler;
  return binding->Call(frame);
}

}  // namespace instep::cpu
