#include "instep/runtime/host_data.h"

#include <algorithm>
#include <set>

namespace instep::runtime {
namespace {

constexpr int64_t kLargestFollowed = int64_t{1} << 20U;

bool takes_little(const graph::Fragment& call) {
  int64_t bytes = 0;
  for (const auto& [kind, type] : call.parameters) {
    if (kind == graph::Parameter::Kind::kArray) bytes += type.bytes();
  }
  return bytes <= kLargestFollowed;
}

bool is_bookkeeping(const graph::Fragment& call) {
  static const std::set<std::string_view> copies{"instep::collective_inputs", "aten::copy_",
                                                 "aten::cat"};
  return call.array_count() > 0 && std::ranges::all_of(call.results, [&](const hlo::Type& type) {
           return type.bytes() <= kLargestFollowed &&
                  (!is_float(type.dtype) || copies.contains(call.op));
         });
}

// Deals a step's numbers out to its calls.
class NumberDealer {
 public:
  explicit NumberDealer(const graph::Step& step) : step_(step) {}

  // A step that has nothing but the next call's numbers.
  graph::Step deal(const graph::Fragment& call) {
    graph::Step own;
    for (size_t i = 0; i < graph::kNumberDTypes.size(); ++i) {
      const auto count_of = [&](graph::Parameter::Kind kind) -> size_t {
        return std::ranges::count_if(call.parameters, [&](const graph::Parameter& each) {
          return each.kind == kind && graph::number_buffer_of(each.type.dtype) == i;
        });
      };
      const size_t count = count_of(graph::Parameter::Kind::kNumber);
      if (count + count_of(graph::Parameter::Kind::kHiddenZero) == 0) continue;
      const std::span<const std::byte> all = step_.numbers[i];
      const size_t width = byte_size(graph::kNumberDTypes[i]);
      const size_t zero = graph::reserved_places(i) * width;
      for (const auto part : {all.first(zero), all.subspan(zero + dealt_[i], count * width)}) {
        own.numbers[i].insert(own.numbers[i].end(), part.begin(), part.end());
      }
      dealt_[i] += count * width;
    }
    return own;
  }

 private:
  const graph::Step& step_;
  std::array<size_t, graph::kNumberDTypes.size()> dealt_{};
};

}  // namespace

void HostData::learn(const std::string& description, const Meet& meet) {
  const std::scoped_lock lock(mutex_);
  meetings_.try_emplace(description, meet);
}

void HostData::follow(const graph::Step& step, Arrays& arrays) {
  NumberDealer numbers(step);
  auto wire = step.program->wiring.begin();
  for (const graph::FragmentPtr& call : step.program->calls) {
    Arrays operands;
    for (size_t i = 0; i < call->array_count(); ++i) operands.push_back(arrays[*wire++]);
    graph::Step own = numbers.deal(*call);
    const bool is_known = std::ranges::count(operands, nullptr) == 0;
    Arrays results;
    if (const auto& meeting = call->meeting; takes_little(*call) && meeting) {
      results = meet(*meeting, operands);
    } else if (takes_little(*call) && is_known && is_bookkeeping(*call)) {
      results = compute(call, operands, std::move(own));
    }
    results.resize(call->results.size());
    arrays.insert(arrays.end(), results.begin(), results.end());
  }
}

HostData::Arrays HostData::meet(const graph::Meeting& meeting, const Arrays& operands) {
  std::unique_lock lock(mutex_);
  const Meet& carry_out = meetings_.at(meeting.description);
  lock.unlock();
  return carry_out(operands);
}

HostData::Arrays HostData::compute(const graph::FragmentPtr& call, const Arrays& operands,
                                   graph::Step step) {
  if (!engine_) engine_.emplace(cpu_, 1);
  graph::Program program;
  program.add(call, nullptr);
  for (const auto& [kind, type] : call->parameters) {
    if (kind != graph::Parameter::Kind::kArray) continue;
    const size_t array = program.inputs.size();
    step.inputs.push_back(engine_->upload(0, type, operands[array]->data()));
    program.wiring.push_back(static_cast<int>(array));
    program.inputs.push_back(type);
  }
  std::vector<graph::Value> values;
  for (size_t i = 0; i < call->results.size(); ++i) {
    program.outputs.push_back({.array = static_cast<int>(operands.size() + i), .donor = -1});
    values.push_back(
        {call->results[i], step.outputs.emplace_back(std::make_shared<graph::Outcome>())});
  }
  for (size_t i = 0; i < graph::kNumberDTypes.size(); ++i) {
    program.number_counts[i] = std::ssize(step.numbers[i]) / byte_size(graph::kNumberDTypes[i]);
  }
  step.compiled = engine_->look_up(program).compiled;
  engine_->build(*step.compiled, program);
  step.program = std::make_shared<const graph::Program>(std::move(program));
  engine_->run(0, step);

  Arrays results;
  for (const graph::Value& value : values) {
    Bytes bytes(value.type.bytes());
    engine_->read(value, 0, bytes);
    results.push_back(std::make_shared<const Bytes>(std::move(bytes)));
  }
  return results;
}

}  // namespace instep::runtime
