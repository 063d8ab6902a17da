#include "instep/interpreter/schedule.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "instep/graph/flow.h"
#include "instep/interpreter/arena.h"
#include "instep/interpreter/fragments.h"

namespace instep::interpreter {
namespace {

using Home = Schedule::Home;

// For each parameter, the array that it gets, or -1.
c10::SmallVector<int, 8> arrays_by_parameter(const graph::Fragment& call,
                                             std::span<const int> operands) {
  c10::SmallVector<int, 8> arrays;
  for (size_t next = 0; const graph::Parameter& parameter : call.parameters) {
    arrays.push_back(parameter.kind == graph::Parameter::Kind::kArray ? operands[next++] : -1);
  }
  return arrays;
}

void assign_homes(const graph::Program& program, const graph::Flow& flow, Schedule& schedule) {
  auto& homes = schedule.homes;
  auto& home_of = schedule.home_of;
  const auto inputs = static_cast<int>(program.inputs.size());
  std::vector<bool> is_donated(inputs);
  for (const graph::Program::Output& output : program.outputs) {
    if (output.donor >= 0) is_donated[output.donor] = true;
  }
  for (int i = 0; i < inputs; ++i) {
    home_of.push_back(i);
    homes.push_back({.bytes = program.inputs[i].bytes(), .last_call = flow.last_reader[i]});
  }
  // How often the current call takes each array.
  std::vector<int> takes(flow.types.size());
  for (int call = 0; call < std::ssize(program.calls); ++call) {
    const auto arrays = arrays_by_parameter(*program.calls[call], flow.operands(call));
    for (const int array : flow.operands(call)) ++takes[array];
    for (size_t i = 0; i < program.calls[call]->results.size(); ++i) {
      const size_t result = home_of.size();
      const auto is_free = [&](int parameter) {
        const int array = arrays[parameter];
        if (array < 0 || takes[array] != 1 || flow.last_reader[array] != call ||
            flow.output[array] >= 0)
          return false;
        const int home = home_of[array];
        return home >= inputs || (is_donated[home] && program.inputs[home] == *flow.types[result]);
      };
      const std::vector<int>& sources = schedule.calls[call].routine->may_overwrite[i];
      const auto source = std::ranges::find_if(sources, is_free);
      if (source == sources.end()) {
        home_of.push_back(static_cast<int>(homes.size()));
        homes.push_back({.bytes = flow.types[result]->bytes(), .first_call = call});
      } else {
        home_of.push_back(home_of[arrays[*source]]);
        takes[arrays[*source]] = 0;
      }
      Home& home = homes[home_of.back()];
      home.last_call = std::max(call, flow.last_reader[result]);
      home.output = flow.output[result];
      home.type = flow.types[result];
    }
    for (const int array : flow.operands(call)) takes[array] = 0;
  }
}

// Gathers sweeps, as long as none needs an element that another part makes or overwrites.
class Batch {
 public:
  Batch(const Schedule& schedule, int first) : schedule_(schedule), first_(first) {}

  bool admit(int call, std::span<const int> arrays_by_parameter, int result) {
    // Nothing is freed until a batch ends.
    constexpr int64_t kMostDeadBytes = int64_t{16} << 20U;
    constexpr size_t kMostCalls = 32;
    const std::optional<Routine::Sweep>& sweep = schedule_.calls[call].routine->sweep;
    if (!sweep || dead_bytes_ > kMostDeadBytes || written_.size() == kMostCalls) return false;
    if (!written_.empty() && sweep->count != count_) return false;
    const int target = schedule_.home_of[result];
    for (int i = 0; i < std::ssize(arrays_by_parameter); ++i) {
      if (arrays_by_parameter[i] < 0) continue;
      const int home = schedule_.home_of[arrays_by_parameter[i]];
      const Home& own = schedule_.homes[home];
      if (home != target && own.last_call == call && own.first_call < first_)
        dead_bytes_ += own.bytes;
      if (std::ranges::count(sweep->in_step, i) > 0) continue;
      if (std::ranges::count(written_, home) > 0) return false;
      read_freely_.push_back(home);
    }
    if (std::ranges::count(read_freely_, target) > 0) return false;
    written_.push_back(target);
    count_ = sweep->count;
    return true;
  }

 private:
  const Schedule& schedule_;
  int first_;
  int64_t count_ = 0;
  int64_t dead_bytes_ = 0;
  c10::SmallVector<int, 16> written_;
  c10::SmallVector<int, 16> read_freely_;
};

// For the temporaries that do not outlast the calls [first, end), which then never leave the cache.
void lay_out_parts(const graph::Flow& flow, int first, int end, Schedule& schedule) {
  const auto bytes_of = [](const Home& home) {
    return Routine::Sweep::kPart * byte_size(home.type->dtype);
  };
  Arena parts;
  std::vector<const Home*> live;
  for (int call = first; call < end; ++call) {
    Home& home = schedule.homes[schedule.home_of[flow.first_result[call]]];
    if (home.first_call == call && home.last_call < end && home.output < 0) {
      home.is_in_parts = true;
      home.offset = parts.take(bytes_of(home));
      live.push_back(&home);
    }
    for (const Home* each : live) {
      if (each->last_call == call) parts.give_back(each->offset, bytes_of(*each));
    }
  }
  schedule.calls[first].part_bytes = parts.size();
}

void form_batches(const graph::Program& program, const graph::Flow& flow, Schedule& schedule) {
  const auto size = static_cast<int>(program.calls.size());
  for (int first = 0; first < size;) {
    Batch batch(schedule, first);
    int end = first;
    while (end < size && flow.first_result[end + 1] == flow.first_result[end] + 1 &&
           batch.admit(end, arrays_by_parameter(*program.calls[end], flow.operands(end)),
                       flow.first_result[end])) {
      ++end;
    }
    if (end > first + 1) lay_out_parts(flow, first, end, schedule);
    for (end = std::max(end, first + 1); first < end; ++first)
      schedule.calls[first].last_of_batch = end - 1;
  }
  for (Home& home : schedule.homes) {
    if (home.last_call >= 0) home.last_call = schedule.calls[home.last_call].last_of_batch;
  }
}

int fullest_call(const std::vector<Home*>& temporaries, size_t calls) {
  std::vector<int64_t> bytes(calls + 1);
  for (const Home* home : temporaries) {
    bytes[home->first_call] += home->bytes;
    bytes[home->last_call + 1] -= home->bytes;
  }
  std::partial_sum(bytes.begin(), bytes.end(), bytes.begin());
  return static_cast<int>(std::ranges::max_element(bytes) - bytes.begin());
}

// Temporaries borrow outputs that are made after their end, as activations can gradients.
void lodge_in_outputs(std::vector<Home*> guests, Schedule& schedule) {
  constexpr int64_t kSmallestGuest = int64_t{64} << 10U;
  const int fullest = fullest_call(guests, schedule.calls.size());
  std::erase_if(guests, [&](const Home* home) {
    return home->bytes < kSmallestGuest || home->first_call > fullest || home->last_call < fullest;
  });
  std::ranges::stable_sort(guests, std::greater(), &Home::last_call);
  std::multimap<int64_t, int> hosts_by_room;
  auto next_host = static_cast<int>(schedule.homes.size()) - 1;
  for (Home* guest : guests) {
    for (; schedule.homes[next_host].first_call > guest->last_call; --next_host) {
      const Home& host = schedule.homes[next_host];
      if (host.output >= 0) hosts_by_room.emplace(host.bytes, next_host);
    }
    const auto found = hosts_by_room.lower_bound(guest->bytes);
    if (found == hosts_by_room.end()) continue;
    auto room = hosts_by_room.extract(found);
    guest->host = room.mapped();
    guest->offset = room.key() =
        (room.key() - guest->bytes) / Arena::kAlignment * Arena::kAlignment;
    hosts_by_room.insert(std::move(room));
  }
}

void lay_out_arena(const std::vector<Home*>& by_start, Schedule& schedule) {
  std::vector<Home*> by_end = by_start;
  std::ranges::stable_sort(by_end, {}, &Home::last_call);
  int64_t largest = 0;
  for (const Home* home : by_start) largest = std::max(largest, home->bytes);
  // The small lie apart, or one that lasts would break up the room for the large.
  const auto is_small = [&](const Home* home) { return home->bytes < largest / 256; };
  Arena large;
  Arena small;
  auto starting = by_start.begin();
  auto ending = by_end.begin();
  for (int call = 0, first = 0; call < std::ssize(schedule.calls); ++call) {
    for (; starting != by_start.end() && (*starting)->first_call == call; ++starting)
      (*starting)->offset = (is_small(*starting) ? small : large).take((*starting)->bytes);
    schedule.calls[call].scratch_offset = large.take(schedule.calls[call].routine->scratch_bytes);
    if (schedule.calls[call].last_of_batch != call) continue;
    for (; first <= call; ++first)
      large.give_back(schedule.calls[first].scratch_offset,
                      schedule.calls[first].routine->scratch_bytes);
    for (; ending != by_end.end() && (*ending)->last_call == call; ++ending)
      (is_small(*ending) ? small : large).give_back((*ending)->offset, (*ending)->bytes);
  }
  for (Home* home : by_start) home->offset += is_small(home) ? large.size() : 0;
  schedule.arena_bytes = large.size() + small.size();
}

}  // namespace

Schedule::Schedule(const graph::Program& program) {
  for (const graph::FragmentPtr& call : program.calls)
    calls.push_back({.routine = &routine_of(*call)});
  const graph::Flow flow(program);
  assign_homes(program, flow, *this);
  form_batches(program, flow, *this);
  std::vector<Home*> temporaries;
  for (Home& home : std::span(homes).subspan(program.inputs.size())) {
    if (home.output < 0 && !home.is_in_parts) temporaries.push_back(&home);
    if (home.output >= 0) output_bytes += home.bytes;
  }
  lodge_in_outputs(temporaries, *this);
  std::erase_if(temporaries, [](const Home* home) { return home->host >= 0; });
  lay_out_arena(temporaries, *this);
}

}  // namespace instep::interpreter
