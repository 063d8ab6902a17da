#include "instep/advice/advisor.h"

#include <algorithm>
#include <utility>

#include <c10/util/Exception.h>

#include "instep/advice/difference.h"
#include "instep/advice/strict.h"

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

std::string without_numbers(std::string description) {
  std::erase_if(description, [](char each) { return each >= '0' && each <= '9'; });
  return description;
}

// As those of a send do. Its shape is that of another program's result, which gets the blame.
bool only_carries(const graph::Program& program) {
  return program.calls.size() <= 3 && std::ranges::any_of(program.calls, [](const auto& call) {
           return call->meeting || call->op == "instep::collective_inputs";
         });
}

// A partitioned program's sizes are padded.
std::shared_ptr<const graph::Program> as_the_user_made_it(const graph::Step& step) {
  if (!step.recorded) return step.program;
  auto program = std::make_shared<graph::Program>(*step.recorded);
  program->shardings = step.program->shardings;
  return program;
}

std::atomic<bool> is_asked = false;

}  // namespace

void Advisor::explain_all_programs() { is_asked = true; }

Advisor::Advisor(bool compiles_all)
    : is_strict_(is_strict_by_environment()), compiles_new_programs_(compiles_all) {}

bool Advisor::explains() const { return is_strict_ || compiles_new_programs_ || is_asked; }

void Advisor::note_step(const graph::Step& step, uint64_t ticket, graph::Ending ending,
                        bool is_new) {
  if (is_new && !step.is_interpreted) compiles_new_programs_ = true;
  is_new &= explains();
  known_steps_ = is_new ? 0 : std::min(known_steps_ + 1, kStepsToSettle);
  const std::scoped_lock lock(mutex_);
  if (!reads_.empty()) {
    for (const auto& input : step.inputs) {
      const auto read = std::ranges::lower_bound(reads_, input->ticket, {}, &Read::ticket);
      if (read != reads_.end() && read->ticket == input->ticket) read->has_cut = true;
    }
  }
  if (ending == graph::Ending::kRead) push_bounded(reads_, {.ticket = ticket}, kReadsKept);
  if (is_new)
    new_programs_.push_back({.program = as_the_user_made_it(step),
                             .ending = ending,
                             .is_compiled = !step.is_interpreted});
  if (is_new) has_new_programs_ = true;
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
             "optimizer.step(), or keep the value on the device, as torch.where does. If the read "
             "is a GradScaler's, pass fused=True to the optimizer."));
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
  const Activity activity = has_new_programs_.exchange(false) ? host().activity() : Activity{};
  std::unique_lock lock(mutex_);
  if (!reads_.empty() && !reads_.back().line) reads_.back().line = here;
  std::vector<std::string> warnings = std::exchange(warnings_, {});
  for (const NewProgram& made : std::exchange(new_programs_, {}))
    explain(made, here, activity, warnings);
  lock.unlock();
  for (const std::string& warning : warnings) TORCH_WARN(warning);
}

void Advisor::explain(const NewProgram& made, Line end, const Activity& activity,
                      std::vector<std::string>& warnings) {
  // A framework trains and evaluates at the one line that calls it.
  const auto placed = [&](Line line) {
    return activity.name.empty() ? line : intern_line(text(*line, ", in ", activity.name));
  };
  auto& earlier = programs_[placed(end)];
  Difference nearest{.description = text("a new step of ", made.program->calls.size(), " ops")};
  for (const auto& program : earlier) {
    Difference candidate = difference(*made.program, *program);
    if (candidate.likeness >= nearest.likeness) nearest = std::move(candidate);
  }
  // The parts into which the device cuts one long step are unlike each other, and nobody's fault.
  const bool is_repeat =
      !earlier.empty() && (made.ending != graph::Ending::kOwnAccord ||
                           (nearest.has_same_ops && !only_carries(*made.program)));
  push_bounded(earlier, made.program, kProgramsKept);

  const Line line = placed(nearest.line ? nearest.line : end);
  Blame& blame = blames_[{line, without_numbers(nearest.description)}];
  blame.cause = {.count = blame.cause.count + 1, .line = line, .description = nearest.description};
  if (!is_repeat) return;
  const bool library_has_cure =
      !activity.cure.empty() &&
      (activity.name.empty() ? nearest.is_in_inputs : nearest.is_in_shapes);
  blame.cause.description += ": " + (library_has_cure ? activity.cure : nearest.cure);
  push_bounded(recompilations_, text(*line, ": ", blame.cause.description), kRecompilationsKept);
  if (!made.is_compiled && !is_strict_) return;
  push_bounded(lately_blamed_, line, kRepeatsToWarn);
  if (++blame.repeats < kRepeatsToWarn || told_.contains(line)) return;
  // A loop that has several steps in each turn gets one warning.
  told_.insert(lately_blamed_.begin(), lately_blamed_.end());
  warnings.push_back(text(made.is_compiled ? "The xla device keeps" : "An accelerator would keep",
                          " compiling because of ", recompilations_.back(), "."));
}

std::vector<std::string> Advisor::recompilations() {
  advise();
  const std::scoped_lock lock(mutex_);
  return {recompilations_.begin(), recompilations_.end()};
}

std::vector<Advisor::Cause> Advisor::causes() {
  advise();
  const std::scoped_lock lock(mutex_);
  std::vector<Cause> causes;
  for (const auto& [kind, blame] : blames_) causes.push_back(blame.cause);
  return causes;
}

}  // namespace instep::advice
