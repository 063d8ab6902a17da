#include "instep/interpreter/interpretation.h"

#include <algorithm>

#include <ATen/Context.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>

#include "instep/graph/checks.h"
#include "instep/interpreter/arena.h"
#include "instep/pjrt/plugin_heap.h"

namespace instep::interpreter {
namespace {

using ParameterKind = graph::Parameter::Kind;

std::byte* memory_of(const pjrt::Buffer& buffer) {
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): only new and donated ones are written.
  return static_cast<std::byte*>(const_cast<void*>(buffer.address()));
}

class Run {
 public:
  Run(const Schedule& schedule, const graph::Step& step, const Interpretation::Allocate& allocate,
      std::byte* arena)
      : schedule_(schedule),
        step_(step),
        allocate_(allocate),
        arena_(arena),
        addresses_(schedule.homes.size()),
        verdicts_(step.program->check_count, graph::Check::kPassed),
        next_array_(step.inputs.size()) {
    for (size_t i = 0; i < step.inputs.size(); ++i)
      addresses_[i] = memory_of(step.inputs[i]->buffer);
    for (size_t i = 0; i < numbers_taken_.size(); ++i)
      numbers_taken_[i] = graph::reserved_places(i);
  }

  std::vector<int64_t> verdicts() && {
    const auto& calls = step_.program->calls;
    for (int call = 0; call < std::ssize(calls); call = schedule_.calls[call].last_of_batch + 1) {
      if (calls[call]->is_guarded() &&
          graph::FailedCheck::first_among(std::span(verdicts_).first(next_check_))) {
        return std::move(verdicts_);
      }
      run_batch(call, schedule_.calls[call].last_of_batch);
    }
    for (size_t i = 0; i < step_.inputs.size(); ++i) {
      const int output = schedule_.homes[i].output;
      if (output >= 0) step_.outputs[output]->buffer = std::move(step_.inputs[i]->buffer);
    }
    return std::move(verdicts_);
  }

 private:
  void* argument(const graph::Parameter& parameter) {
    if (parameter.kind == ParameterKind::kArray)
      return addresses_[schedule_.home_of[step_.program->wiring[next_wire_++]]];
    if (parameter.kind == ParameterKind::kToken) return nullptr;
    const size_t buffer = graph::number_buffer_of(parameter.type.dtype);
    const int64_t place = parameter.kind == ParameterKind::kNumber ? numbers_taken_[buffer]++ : 0;
    // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): only arrays are overwritten.
    return const_cast<std::byte*>(&step_.numbers[buffer][place * byte_size(parameter.type.dtype)]);
  }

  // Memory is allocated at its first use.
  std::byte* address_of(int index) {
    const Schedule::Home& home = schedule_.homes[index];
    std::byte*& address = addresses_[index];
    if (address || home.first_call < 0 || home.is_in_parts) return address;
    if (home.output < 0)
      return address = (home.host < 0 ? arena_ : address_of(home.host)) + home.offset;
    return address = memory_of(step_.outputs[home.output]->buffer = allocate_(*home.type));
  }

  // As eager PyTorch frees saved activations during a backward pass, and gradients after it.
  void free_if_unwanted(int index, int call) const {
    const Schedule::Home& home = schedule_.homes[index];
    const bool is_input = home.first_call < 0;
    if (home.last_call != call || is_input == (home.output >= 0)) return;
    const auto& outcome = is_input ? step_.inputs[index] : step_.outputs[home.output];
    if (outcome.use_count() == 1) outcome->buffer = {};
  }

  std::span<void* const> given_to(int call) {
    const graph::Fragment& fragment = *step_.program->calls[call];
    given_.clear();
    for (const graph::Parameter& each : fragment.parameters) given_.push_back(argument(each));
    for (size_t i = 0; i < fragment.results.size(); ++i)
      given_.push_back(address_of(schedule_.home_of[next_array_++]));
    for (size_t i = 0; i < fragment.checks.size(); ++i) given_.push_back(&verdicts_[next_check_++]);
    if (fragment.has_effect) given_.push_back(nullptr);
    return given_;
  }

  std::byte* scratch_of(int call) const { return arena_ + schedule_.calls[call].scratch_offset; }

  void run_batch(int first, int last) {
    const size_t first_wire = next_wire_;
    if (first == last) {
      schedule_.calls[first].routine->run(given_to(first), scratch_of(first), Threads::own());
    } else {
      sweep(first, last);
    }
    for (size_t wire = first_wire; wire < next_wire_; ++wire)
      free_if_unwanted(schedule_.home_of[step_.program->wiring[wire]], last);
  }

  // One call of a batch.
  struct Sweep {
    const Routine::Sweep* own;
    Routine::Addresses areas;
    // The areas that are held in parts.
    c10::SmallVector<std::pair<size_t, const Schedule::Home*>, 4> parted;
  };

  // Runs the passes before its last.
  Sweep prepare(int call) {
    const Routine& routine = *schedule_.calls[call].routine;
    const graph::Fragment& fragment = *step_.program->calls[call];
    c10::SmallVector<int, 8> arrays;
    for (size_t wire = next_wire_; const graph::Parameter& each : fragment.parameters)
      arrays.push_back(each.kind == ParameterKind::kArray ? step_.program->wiring[wire++] : -1);
    arrays.push_back(static_cast<int>(next_array_));
    // NOLINTNEXTLINE(bugprone-unchecked-optional-access): a batch holds nothing else.
    Sweep sweep{&*routine.sweep, routine.addresses_of(given_to(call), scratch_of(call))};
    for (size_t i = 0; i < routine.areas.size(); ++i) {
      const auto [kind, index] = routine.areas[i];
      if (kind != Routine::Place::Kind::kGiven || arrays[index] < 0) continue;
      const Schedule::Home& home = schedule_.homes[schedule_.home_of[arrays[index]]];
      if (home.is_in_parts) sweep.parted.emplace_back(i, &home);
    }
    for (size_t i = 0; i + 1 < routine.passes.size(); ++i)
      routine.passes[i]({sweep.areas, Threads::own()});
    return sweep;
  }

  void sweep(int first, int last) {
    constexpr int64_t kPart = Routine::Sweep::kPart;
    std::vector<Sweep> sweeps;
    for (int call = first; call <= last; ++call) sweeps.push_back(prepare(call));
    const int64_t count = sweeps[0].own->count;
    Threads::own().parallel_for((count + kPart - 1) / kPart, 1, [&](int64_t begin, int64_t end) {
      struct alignas(Arena::kAlignment) Line {
        std::array<std::byte, Arena::kAlignment> bytes;
      };
      thread_local std::vector<Line> parts;
      parts.resize(std::max(parts.size(), schedule_.calls[first].part_bytes / sizeof(Line)));
      std::vector<Sweep> calls = sweeps;
      for (int64_t start = begin * kPart; start < end * kPart; start += kPart) {
        for (auto& [own, areas, parted] : calls) {
          // Where the array would start, if this part of it lay there.
          for (const auto& [area, home] : parted) {
            const auto place = reinterpret_cast<intptr_t>(parts.data()) + home->offset;
            const auto address = place - start * byte_size(home->type->dtype);
            // NOLINTNEXTLINE(performance-no-int-to-ptr): it may lie outside any object.
            areas[area] = reinterpret_cast<std::byte*>(address);
          }
          own->run({areas, Threads::own()}, start, std::min(start + kPart, count));
        }
      }
    });
  }

  const Schedule& schedule_;
  const graph::Step& step_;
  const Interpretation::Allocate& allocate_;
  std::byte* arena_;
  // Of each home.
  std::vector<std::byte*> addresses_;
  std::vector<int64_t> verdicts_;
  size_t next_wire_ = 0;
  size_t next_array_;
  size_t next_check_ = 0;
  std::array<int64_t, graph::kNumberDTypes.size()> numbers_taken_{};
  std::vector<void*> given_;
};

}  // namespace

std::vector<int64_t> Interpretation::run(const graph::Step& step, const Allocate& allocate) const {
  void* const arena =
      pjrt::plugin_heap().allocate_at_least(std::max<int64_t>(schedule_.arena_bytes, 1));
  if (!arena) {
    throw pjrt::Error(PJRT_Error_Code_RESOURCE_EXHAUSTED,
                      text("Out of memory allocating ", schedule_.arena_bytes, " bytes."));
  }
  keep_libtorch_on_this_thread();
  const c10::InferenceMode no_autograd;
  at::Context::setFlushDenormal(true);  // As XLA does.
  const auto clean_up = c10::make_scope_exit([&] {
    at::Context::setFlushDenormal(false);
    pjrt::plugin_heap().release(arena);
  });
  // A failure reads as it does when a compiled program reports it.
  try {
    return Run(schedule_, step, allocate, static_cast<std::byte*>(arena)).verdicts();
  } catch (const pjrt::Error&) {
    throw;
  } catch (const c10::Error& error) {
    throw pjrt::Error(PJRT_Error_Code_INTERNAL, error.what_without_backtrace());
  } catch (const std::exception& error) {
    throw pjrt::Error(PJRT_Error_Code_INTERNAL, error.what());
  }
}

}  // namespace instep::interpreter
