#include "instep/runtime/rehearsal.h"

#include <algorithm>
#include <bit>
#include <set>

#include "instep/graph/flow.h"

namespace instep::runtime {
namespace {

// Enough for a batch, and far less than a large model.
constexpr size_t kLargestUploadKept = size_t{64} << 20U;
constexpr size_t kBytesKept = size_t{256} << 20U;

uint64_t bits_of_one(hlo::DType dtype) {
  switch (dtype) {
    case hlo::DType::kF16:
      return 0x3C00;
    case hlo::DType::kBF16:
      return 0x3F80;
    case hlo::DType::kF32:
      return std::bit_cast<uint32_t>(1.0F);
    case hlo::DType::kF64:
      return std::bit_cast<uint64_t>(1.0);
    default:
      return 1;
  }
}

bool gives_zero(const graph::Fragment& call, bool takes_only_zeros) {
  static const std::set<std::string_view> tests_for_trouble{
      "aten::isnan",    "aten::isinf", "aten::isposinf",
      "aten::isneginf", "aten::any",   "aten::_amp_foreach_non_finite_check_and_unscale_"};
  if (call.op == "aten::logical_not" || call.op == "aten::bitwise_not") return !takes_only_zeros;
  return takes_only_zeros || tests_for_trouble.contains(call.op);
}

// Extends the flags of a program's inputs to all its arrays.
void spread_zeros(const graph::Program& program, std::vector<bool>& is_zero) {
  std::span<const int> wiring = program.wiring;
  for (const graph::FragmentPtr& call : program.calls) {
    const auto operands = wiring.first(call->array_count());
    wiring = wiring.subspan(operands.size());
    const bool takes_only_zeros =
        !operands.empty() && std::ranges::all_of(operands, [&](int i) { return is_zero[i]; });
    is_zero.insert(is_zero.end(), call->results.size(), gives_zero(*call, takes_only_zeros));
  }
}

}  // namespace

std::shared_ptr<Rehearsal>& Rehearsal::current() {
  static auto* rehearsal = new std::shared_ptr<Rehearsal>;
  return *rehearsal;
}

void Rehearsal::play_spmd(int devices) {
  partition_among(
      devices, 1,
      std::bind_front(&PluginEngine::propagate, std::make_shared<PluginEngine>(cpu_, devices)));
}

void Rehearsal::divide(graph::Outcome& upload, const hlo::Type& type,
                       const hlo::Sharding* sharding) {
  upload.sharding = sharding;
  const std::scoped_lock lock(notes_mutex_);
  Array& array = arrays_[&upload];
  array.owner = upload.weak_from_this();
  array.bytes = sharding->part(type).bytes();
}

std::shared_ptr<graph::Outcome> Rehearsal::upload_parts(const hlo::Type& type,
                                                        const hlo::Sharding* sharding,
                                                        std::span<const void* const> /*parts*/) {
  auto outcome = std::make_shared<graph::Outcome>();
  {
    const std::scoped_lock lock(notes_mutex_);
    arrays_.erase(outcome.get());
  }
  divide(*outcome, type, sharding);
  return outcome;
}

std::vector<Rehearsal::Record> Rehearsal::programs() {
  const std::scoped_lock lock(notes_mutex_);
  return programs_;
}

std::map<std::string, int64_t> Rehearsal::placeholder_reads() {
  const std::scoped_lock lock(notes_mutex_);
  return placeholder_reads_;
}

Rehearsal::Array Rehearsal::array_of(const graph::Outcome& outcome) const {
  const auto found = arrays_.find(&outcome);
  return found == arrays_.end() || found->second.owner.expired() ? Array{} : found->second;
}

std::shared_ptr<graph::Outcome> Rehearsal::upload(int /*place*/, const hlo::Type& type,
                                                  const void* data) {
  auto outcome = std::make_shared<graph::Outcome>();
  const std::scoped_lock lock(notes_mutex_);
  Array& array = arrays_[outcome.get()] = {.owner = outcome};
  // Under SPMD it waits on the host.
  if (!target().is_partitioned()) array.bytes = type.bytes();
  const std::span bytes(static_cast<const std::byte*>(data), type.bytes());
  if (bytes.size() <= kLargestUploadKept)
    array.data = keep(std::make_shared<const Bytes>(bytes.begin(), bytes.end()));
  return outcome;
}

std::weak_ptr<const Rehearsal::Bytes> Rehearsal::keep(HostData::Array data) {
  if (!data) return {};
  for (kept_bytes_ += data->size(); kept_bytes_ > kBytesKept && !kept_.empty(); kept_.pop_front())
    kept_bytes_ -= kept_.front()->size();
  return kept_.emplace_back(std::move(data));
}

void Rehearsal::read(const graph::Value& value, size_t offset, std::span<std::byte> destination) {
  std::unique_lock lock(notes_mutex_);
  const Array array = array_of(*value.outcome);
  lock.unlock();
  if (const auto data = array.data.lock()) {
    std::ranges::copy(std::span(*data).subspan(offset, destination.size()), destination.begin());
    return;
  }
  const Line line = host().user_line();
  lock.lock();
  ++placeholder_reads_[*line];
  const auto element = std::bit_cast<std::array<std::byte, sizeof(uint64_t)>>(
      array.is_zero ? uint64_t{0} : bits_of_one(value.type.dtype));
  const size_t last_byte = byte_size(value.type.dtype) - 1;
  for (size_t i = 0; i < destination.size(); ++i)
    destination[i] = element[(offset + i) & last_byte];
}

void Rehearsal::copy(int /*place*/, const hlo::Type& /*type*/, const graph::Outcome& from,
                     graph::Outcome& to) {
  const std::scoped_lock lock(notes_mutex_);
  Array array = array_of(from);
  array.owner = to.weak_from_this();
  arrays_[&to] = std::move(array);
}

Engine::Run Rehearsal::run(int /*place*/, const graph::Step& step) {
  const graph::Program& program = *step.program;
  std::unique_lock lock(notes_mutex_);
  std::erase_if(arrays_, [](const auto& entry) { return entry.second.owner.expired(); });
  int64_t other_bytes = 0;
  for (const auto& [outcome, array] : arrays_) other_bytes += array.bytes;
  std::vector<bool> is_zero;
  HostData::Arrays known;
  for (const auto& input : step.inputs) {
    const Array array = array_of(*input);
    other_bytes -= array.bytes;
    is_zero.push_back(array.is_zero);
    known.push_back(array.data.lock());
  }

  const auto [number, is_new] =
      program_numbers_.try_emplace(program.fingerprint(), programs_.size());
  if (is_new) programs_.push_back({.program = step.program});
  Record& record = programs_[number->second];
  ++record.runs;
  record.other_bytes = std::max(record.other_bytes, other_bytes);

  lock.unlock();  // It may wait for peers.
  const graph::Flow flow(program);
  // There are no replicas to tell each other anything under SPMD.
  if (!target().is_partitioned()) host_data_.follow(step, known);
  known.resize(flow.types.size());
  lock.lock();
  spread_zeros(program, is_zero);
  for (size_t i = 0; i < step.outputs.size(); ++i) {
    const auto [array, donor] = program.outputs[i];
    if (donor >= 0) arrays_.erase(step.inputs[donor].get());
    arrays_[step.outputs[i].get()] = {.owner = step.outputs[i],
                                      .bytes = flow.bytes[array],
                                      .is_zero = is_zero[array],
                                      .data = keep(known[array])};
  }
  return {.verdicts = std::vector(program.check_count, graph::Check::kPassed)};
}

}  // namespace instep::runtime
