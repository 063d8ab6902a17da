#include "instep/collective/lockstep.h"

#include <algorithm>

#include "instep/advice/advisor.h"
#include "instep/advice/difference.h"
#include "instep/collective/quorum.h"
#include "instep/graph/split.h"
#include "instep/transport/algorithms.h"

namespace instep::collective {
namespace {

constexpr size_t kDifferencesKept = 1024;

struct Ballot {
  uint64_t digest;
  uint64_t call_count;
  uint64_t origin;
  bool is_lone;
  bool is_built;
  bool is_sure;
};

// Talks with a program's party, in the name of its first collective. So the transport raises,
// with both lines, if they do not agree on that.
class Poll {
 public:
  Poll(transport::Peers& peers, const graph::Program& program)
      : peers_(peers), party_(program.party().begin(), program.party().end()) {
    for (size_t i = 0; i < program.calls.size() && description_.empty(); ++i) {
      const auto& meeting = program.calls[i]->meeting;
      if (meeting) std::tie(description_, line_) = std::tie(meeting->description, program.lines[i]);
    }
    if (!description_.empty()) return;
    description_ = "a step of all hosts' devices";
    line_ = program.line_near(program.calls.size() - 1);
  }

  const Group& party() const { return party_; }
  std::string_view description() const { return description_; }
  Line line() const { return line_; }

  // All their lists, which are of one length, in a row.
  template <class T>
  std::vector<T> gather(std::vector<T> own) const {
    std::vector<T> all(own.size() * party_.size());
    const std::array buffers{buffer_of(own), buffer_of(all)};
    transport::run(peers_, {.kind = transport::Kind::kAllGather,
                            .members = party_,
                            .description = description_,
                            .line = line_,
                            .inputs = std::span(buffers).first(1),
                            .outputs = std::span(buffers).last(1)});
    return all;
  }

 private:
  template <class T>
  static transport::Buffer buffer_of(std::vector<T>& items) {
    const auto bytes = std::as_writable_bytes(std::span(items));
    return {hlo::DType::kU8, bytes.data(), std::ssize(bytes)};
  }

  transport::Peers& peers_;
  Group party_;
  std::string_view description_;
  Line line_ = nullptr;
};

// Where the first replica's program parts from that of the first who differs. The party calls it.
std::string find_difference(const Poll& poll, const graph::Program& program,
                            const std::vector<Ballot>& ballots) {
  const auto is_other = [&](const Ballot& each) { return each.digest != ballots[0].digest; };
  const size_t other = std::ranges::find_if(ballots, is_other) - ballots.begin();
  const size_t longest = std::ranges::max(ballots, {}, &Ballot::call_count).call_count;
  std::vector<advice::CallMark> own = advice::marks_of(program);
  own.resize(longest);
  const auto marks = poll.gather(std::move(own));
  const advice::Parting parting = advice::find_parting(
      std::span(marks).first(longest), std::span(marks).subspan(other * longest, longest));

  transport::FixedText<512> account;
  account.assign(advice::account_of(program, parting));
  const auto accounts = poll.gather(std::vector{account});
  const int64_t first = poll.party()[0];
  if (accounts[0].view() == accounts[other].view()) {
    return text("replica ", first, " ", accounts[0].view(), ", and replica ", poll.party()[other],
                " does so with other inputs, offsets or constants");
  }
  return text("replica ", first, " ", accounts[0].view(), ", where replica ", poll.party()[other],
              " ", accounts[other].view());
}

}  // namespace

Lockstep::Admission Lockstep::admit(const graph::Step& step, const std::function<void()>& build) {
  const graph::Program& program = *step.program;
  const Poll poll(replica_.peers(), program);
  runtime::Executor& executor = replica_.device().executor();
  // Threads must also hold the very same executable.
  const uint64_t digest =
      replica_.shares_client() ? reinterpret_cast<uint64_t>(step.compiled.get()) : program.digest();
  const Ballot own{digest,
                   program.calls.size(),
                   step.origin,
                   graph::is_lone_meeting(program),
                   step.is_interpreted || step.compiled->is_built(),
                   step.is_sure};
  std::vector<Ballot> ballots;
  while (true) {
    const runtime::Timeline::Span span = executor.time_collective("comparing programs");
    ballots = poll.gather(std::vector{own});
    if (std::ranges::count(ballots, digest, &Ballot::digest) == std::ssize(ballots)) break;
    if (!program.hosts.empty()) {
      replica_.peers().raise(text(
          "The hosts run different programs: ", find_difference(poll, program, ballots),
          ". In SPMD mode, all must make the same ops and reads of sharded tensors. Read on every "
          "host, and let only the printing differ."));
    }
    const auto lone = std::ranges::count(ballots, true, &Ballot::is_lone);
    if (lone == std::ssize(ballots)) {
      replica_.peers().raise(text("The replicas made different programs of ", poll.description(),
                                  " at ", *poll.line(), ". Give them all the same settings."));
    }
    if (lone == 0) {
      Key digests;
      for (const Ballot& ballot : ballots) digests.push_back(static_cast<int64_t>(ballot.digest));
      if (differences_.size() >= kDifferencesKept) differences_.clear();
      std::string& difference = differences_[KeyHash()(digests)];
      if (difference.empty()) difference = find_difference(poll, program, ballots);
      if (replica_.ordinal() == poll.party()[0]) executor.advisor().note_difference(difference);
    }
    // A lone collective waits here until the others have come to theirs.
    if (!own.is_lone) return Admission::kRefused;
  }
  if (std::ranges::count(ballots, own.origin, &Ballot::origin) != std::ssize(ballots)) {
    replica_.peers().raise(text(
        "The hosts gave the step that ends at ", *poll.line(),
        " different numbers, seeds or uploaded tensors, where each must have the same. Seed them "
        "alike before the model is made. For a batch of each host's own, give the loader a "
        "ShardingSpec with minibatch=True."));
  }
  if (!std::ranges::all_of(ballots, &Ballot::is_built)) {
    // Nobody enters the device while a peer's compilation may yet fail.
    build();
    poll.gather(std::vector{own});
  }
  if (replica_.shares_client()) await_quorum(replica_, poll.party());
  return std::ranges::all_of(ballots, &Ballot::is_sure) ? Admission::kSure : Admission::kInDoubt;
}

// A replica whose check has failed ends the job in place of coming here.
void Lockstep::confirm(const graph::Step& step) {
  const auto span = replica_.device().executor().time_collective("comparing verdicts");
  Poll(replica_.peers(), *step.program).gather(std::vector<uint8_t>{1});
}

void Lockstep::refuse(const graph::Step& step) {
  const graph::Program& program = *step.program;
  transport::run(replica_.peers(),
                 {.members = program.is_joint ? program.party() : std::span(replica_.team()),
                  .description = "off a step that would run out of memory",
                  .line = program.line_near(program.calls.size() - 1)});
}

void Lockstep::watch(const graph::Program& program, std::chrono::duration<double> running) const {
  // A program that its peers have done their part of should still end, and keep its results.
  constexpr auto kPatience = std::chrono::seconds(2);
  if (running < kPatience) return;
  const Poll poll(replica_.peers(), program);
  replica_.peers().watch(
      {.members = poll.party(), .description = poll.description(), .line = poll.line()}, running);
}

}  // namespace instep::collective
