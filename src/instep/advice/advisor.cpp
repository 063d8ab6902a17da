#include "instep/advice/advisor.h"

#include <algorithm>
#include <utility>

#include <c10/util/Exception.h>

#include "instep/advice/difference.h"

namespace instep::advice {
namespace {

// A few sizes are what padding is meant to give, and a loop's first steps differ from the rest.
constexpr int kRepeatsToWarn = 5;
constexpr size_t kProgramsKept = 8;
constexpr size_t kReadsKept = 64;
constexpr size_t kRecompilationsKept = 64;

template <class T>
void push_bounded(std::deque<T>& items, T item, size_t most) {
  items.push_back(std::move(item));
  if (items.size() > most) items.pop_front();
}

// Stands for one kind of difference at one line, whatever its numbers. A framework's start-up,
// validation and logging all happen at the line that calls it, but each differs in its own way.
Line cause_at(Line line, std::string description) {
  std::erase_if(description, [](char each) { return each >= '0' && each <= '9'; });
  return intern_line(text(*line, ": ", description));
}

}  // namespace

void Advisor::note_step(const graph::Step& step, uint64_t ticket, graph::Ending ending,
                        bool is_new) {
  known_steps_ = is_new ? 0 : std::min(known_steps_ + 1, kStepsToSettle);
  const std::scoped_lock lock(mutex_);
  if (!reads_.empty()) {
    for (const auto& input : step.inputs) {
      const auto read = std::ranges::lower_bound(reads_, input->ticket, {}, &Read::ticket);
      if (read != reads_.end() && read->ticket == input->ticket) read->has_cut = true;
    }
  }
  if (ending == graph::Ending::kRead) push_bounded(reads_, {.ticket = ticket}, kReadsKept);
  if (is_new) new_programs_.push_back({.program = step.program, .ending = ending});
  if (is_new || ending == graph::Ending::kRead) has_notes_ = true;
}

void Advisor::note_sync() {
  const std::scoped_lock lock(mutex_);
  std::map<Line, int> cut_steps;
  for (const Read& read : reads_) {
    if (!read.has_cut || !read.line) continue;
    cut_steps[read.line] = cut_steps_[read.line] + 1;
    if (cut_steps[read.line] < kRepeatsToWarn || !excused_.insert(read.line).second) continue;
    warnings_.push_back(
        text("The read at ", *read.line,
             " cuts every step in two, and makes Python wait for the first part. Read after "
             "optimizer.step(), or keep the value on the device, as torch.where does."));
    has_notes_ = true;
  }
  cut_steps_ = std::move(cut_steps);
  reads_.clear();
}

void Advisor::note_difference(const std::string& difference) {
  const std::scoped_lock lock(mutex_);
  if (++differences_[difference] != kRepeatsToWarn) return;
  warnings_.push_back(text("The replicas keep running different programs: ", difference,
                           ". That is safe, but each such step is cut at every collective. Run the "
                           "same ops on all replicas, and let only the printing differ."));
  has_notes_ = true;
}

std::map<std::string, int64_t> Advisor::differences() {
  const std::scoped_lock lock(mutex_);
  return differences_;
}

void Advisor::excuse_reads(Line line) {
  const std::scoped_lock lock(mutex_);
  excused_.insert(line);
}

void Advisor::advise() {
  if (!has_notes_.exchange(false)) return;
  const Line here = host().user_line();
  std::unique_lock lock(mutex_);
  if (!reads_.empty() && !reads_.back().line) reads_.back().line = here;
  std::vector<std::string> warnings = std::exchange(warnings_, {});
  for (const NewProgram& made : std::exchange(new_programs_, {})) explain(made, here, warnings);
  lock.unlock();
  for (const std::string& warning : warnings) TORCH_WARN(warning);
}

void Advisor::explain(const NewProgram& made, Line end, std::vector<std::string>& warnings) {
  auto& earlier = programs_[end];
  Difference nearest{.description = text("a new step of ", made.program->calls.size(), " ops")};
  for (const auto& program : earlier) {
    Difference candidate = difference(*made.program, *program);
    if (candidate.likeness >= nearest.likeness) nearest = std::move(candidate);
  }
  // The parts into which the device cuts one long step are unlike each other, and nobody's fault.
  const bool is_repeat =
      !earlier.empty() && (nearest.has_same_ops || made.ending != graph::Ending::kOwnAccord);
  push_bounded(earlier, made.program, kProgramsKept);

  const Line line = nearest.line ? nearest.line : end;
  Blame& blame = blames_[line];
  blame.cause = {.count = blame.cause.count + 1, .description = nearest.description};
  if (!is_repeat) return;
  push_bounded(recompilations_, text(*line, ": ", nearest.description, ": ", nearest.cure),
               kRecompilationsKept);
  push_bounded(lately_blamed_, line, kRepeatsToWarn);
  const int64_t repeats = ++blames_[cause_at(line, nearest.description)].repeats;
  if (repeats < kRepeatsToWarn || blame.is_told) return;
  // A loop that has several steps in each turn gets one warning.
  for (const Line each : lately_blamed_) blames_[each].is_told = true;
  warnings.push_back(
      text("The xla device keeps compiling because of ", recompilations_.back(), "."));
}

std::vector<std::string> Advisor::recompilations() {
  advise();
  const std::scoped_lock lock(mutex_);
  return {recompilations_.begin(), recompilations_.end()};
}

std::map<std::string, Advisor::Cause> Advisor::causes() {
  advise();
  const std::scoped_lock lock(mutex_);
  std::map<std::string, Cause> causes;
  for (const auto& [line, blame] : blames_) {
    if (blame.cause.count > 0) causes[*line] = blame.cause;
  }
  return causes;
}

}  // namespace instep::advice
