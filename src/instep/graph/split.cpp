#include "instep/graph/split.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "instep/graph/flow.h"

namespace instep::graph {
namespace {

// Makes a program's pieces, one after another.
class Splitter {
 public:
  explicit Splitter(const Program& whole)
      : whole_(whole), flow_(whole), is_disposable_(flow_.types.size()) {
    for (size_t array = whole.inputs.size(); array < flow_.types.size(); ++array) {
      is_disposable_[array] = flow_.output[array] < 0;
    }
    for (const Program::Output& output : whole.outputs) {
      if (output.donor >= 0) is_disposable_[output.donor] = true;
    }
    for (size_t i = 0; i < next_numbers_.size(); ++i) next_numbers_[i] = reserved_places(i);
  }

  Piece next(size_t end) {
    begin_ = std::exchange(end_, static_cast<int>(end));
    Piece piece{.first_call = static_cast<size_t>(begin_),
                .first_numbers = next_numbers_,
                .first_check = next_check_};
    Program program;
    own_inputs_.clear();
    for (int call = begin_; call < end_; ++call) {
      for (const int array : flow_.operands(call)) {
        if (is_made_here(array) || !own_inputs_.try_emplace(array, piece.inputs.size()).second)
          continue;
        piece.inputs.push_back(array);
        program.inputs.push_back(*flow_.types[array]);
      }
    }
    for (int call = begin_; call < end_; ++call) {
      program.add(whole_.calls[call], whole_.lines[call]);
      for (const int array : flow_.operands(call)) program.wiring.push_back(own_number(array));
      count_numbers(*whole_.calls[call], program);
    }
    next_check_ += program.check_count;
    add_shardings(piece, program);
    add_outputs(piece, program);
    piece.program = std::make_shared<const Program>(std::move(program));
    return piece;
  }

 private:
  bool is_made_here(int array) const { return array >= flow_.first_result[begin_]; }
  bool dies_here(int array) const {
    return is_disposable_[array] && flow_.last_reader[array] < end_;
  }

  int own_number(int array) const {
    if (!is_made_here(array)) return own_inputs_.at(array);
    return static_cast<int>(own_inputs_.size()) + array - flow_.first_result[begin_];
  }

  void count_numbers(const Fragment& call, Program& program) {
    for (const auto& [kind, type] : call.parameters) {
      if (kind != Parameter::Kind::kNumber && kind != Parameter::Kind::kHiddenZero) continue;
      const size_t buffer = number_buffer_of(type.dtype);
      int64_t& count = program.number_counts[buffer];
      count = std::max(count, reserved_places(buffer));
      if (kind != Parameter::Kind::kNumber) continue;
      ++count;
      ++next_numbers_[buffer];
    }
  }

  void add_shardings(const Piece& piece, Program& program) const {
    const hlo::Shardings& all = whole_.shardings;
    if (all.empty()) return;
    for (const int array : piece.inputs) program.shardings.push_back(all[array]);
    program.shardings.insert(program.shardings.end(), all.begin() + flow_.first_result[begin_],
                             all.begin() + flow_.first_result[end_]);
    program.is_joint = whole_.is_joint;
    program.hosts = whole_.hosts;
    program.devices = whole_.devices;
  }

  bool are_alike(int a, int b) const {
    return *flow_.types[a] == *flow_.types[b] &&
           (whole_.shardings.empty() || whole_.shardings[a] == whole_.shardings[b]);
  }

  // For the results that could be made in place of an input of the piece, that input.
  std::unordered_map<int, int> heirs() const {
    std::unordered_map<int, int> sources;
    for (int call = begin_; call < end_; ++call) {
      const Fragment& fragment = *whole_.calls[call];
      if (fragment.is_kernel() && !fragment.function.traits.has_call_in_place) continue;
      std::vector<int> dying;
      for (const int array : flow_.operands(call)) {
        if (is_disposable_[array] && flow_.last_reader[array] == call) dying.push_back(array);
      }
      for (int result = flow_.first_result[call]; result < flow_.first_result[call + 1]; ++result) {
        const auto found =
            std::ranges::find_if(dying, [&](int array) { return are_alike(array, result); });
        if (found == dying.end()) continue;
        const int array = *found;
        std::erase(dying, array);
        if (!is_made_here(array)) sources.emplace(result, array);
        if (sources.contains(array)) sources.emplace(result, sources[array]);
      }
    }
    return sources;
  }

  void add_outputs(Piece& piece, Program& program) const {
    // Replicas that agree on a lone meeting must agree on its program.
    const bool is_lone = program.is_joint && program.calls.size() == 1;
    for (int array = flow_.first_result[begin_]; array < flow_.first_result[end_]; ++array) {
      if (!is_lone && flow_.output[array] < 0 && flow_.last_reader[array] < end_) continue;
      piece.outputs.push_back(array);
      program.outputs.push_back({.array = own_number(array), .donor = -1});
    }
    std::vector<bool> is_donated(piece.inputs.size());
    const auto offer = [&](size_t output, int array) {
      const auto input = own_inputs_.find(array);
      int& donor = program.outputs[output].donor;
      if (is_lone || donor >= 0 || input == own_inputs_.end() || !dies_here(array)) return;
      if (!is_donated[input->second]) is_donated[donor = input->second] = true;
    };
    for (size_t i = 0; i < piece.outputs.size(); ++i) {
      if (const int output = flow_.output[piece.outputs[i]]; output >= 0)
        offer(i, whole_.outputs[output].donor);
    }
    const auto sources = heirs();
    for (size_t i = 0; i < piece.outputs.size(); ++i) {
      const int array = piece.outputs[i];
      if (sources.contains(array)) offer(i, sources.at(array));
      if (program.outputs[i].donor < 0) program.new_output_bytes += flow_.bytes[array];
    }
    for (size_t i = 0; i < piece.inputs.size(); ++i) {
      const int array = piece.inputs[i];
      const bool is_held_by_step = array < std::ssize(whole_.inputs);
      if (!is_donated[i] && !is_held_by_step && dies_here(array))
        piece.freed_bytes += flow_.bytes[array];
    }
  }

  const Program& whole_;
  Flow flow_;
  // For each array, whether nothing holds it once its last reader has run.
  std::vector<bool> is_disposable_;
  // The calls of the latest piece, and its number for each array that comes from outside.
  int begin_ = 0;
  int end_ = 0;
  std::unordered_map<int, int> own_inputs_;
  std::array<int64_t, kNumberDTypes.size()> next_numbers_{};
  size_t next_check_ = 0;
};

}  // namespace

std::vector<Piece> split(const Program& program, std::span<const size_t> cuts) {
  Splitter splitter(program);
  std::vector<Piece> pieces;
  for (const size_t cut : cuts) pieces.push_back(splitter.next(cut));
  pieces.push_back(splitter.next(program.calls.size()));
  return pieces;
}

std::vector<Step> steps_of(const Step& whole, std::span<const Piece> pieces) {
  std::vector<std::shared_ptr<Outcome>> arrays = whole.inputs;
  const auto outcome_of = [&](size_t array) -> auto& {
    if (array >= arrays.size()) arrays.resize(array + 1);
    return arrays[array];
  };
  for (size_t i = 0; i < whole.outputs.size(); ++i) {
    outcome_of(whole.program->outputs[i].array) = whole.outputs[i];
  }
  std::vector<Step> steps;
  for (const Piece& piece : pieces) {
    Step& step =
        steps.emplace_back(Step{.program = piece.program, .is_interpreted = whole.is_interpreted});
    for (const int array : piece.inputs) step.inputs.push_back(arrays[array]);
    for (const int array : piece.outputs) {
      std::shared_ptr<Outcome>& outcome = outcome_of(array);
      if (!outcome) outcome = std::make_shared<Outcome>();
      step.outputs.push_back(outcome);
    }
    for (size_t i = 0; i < kNumberDTypes.size(); ++i) {
      const int64_t count = piece.program->number_counts[i];
      if (count == 0) continue;
      const int64_t width = byte_size(kNumberDTypes[i]);
      const int64_t reserved = reserved_places(i) * width;
      const auto own = whole.numbers[i].begin() + piece.first_numbers[i] * width;
      step.numbers[i].assign(whole.numbers[i].begin(), whole.numbers[i].begin() + reserved);
      step.numbers[i].insert(step.numbers[i].end(), own, own + count * width - reserved);
    }
  }
  return steps;
}

bool is_lone_meeting(const Program& program) {
  return program.is_joint && program.calls.size() == 1 &&
         program.outputs.size() == program.calls[0]->results.size();
}

std::vector<Step> split_at_meetings(const Step& step) {
  const std::vector<FragmentPtr>& calls = step.program->calls;
  std::vector<size_t> cuts;
  for (size_t i = 1; i < calls.size(); ++i) {
    if (calls[i - 1]->meeting || calls[i]->meeting) cuts.push_back(i);
  }
  return steps_of(step, split(*step.program, cuts));
}

}  // namespace instep::graph
