#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "instep/graph/step.h"

namespace instep::advice {

// Watches one device's steps for what makes them slow, and tells the user where and why.
class Advisor {
 public:
  // Of the programs that are new in one way at one line.
  struct Cause {
    int64_t count = 0;
    Line line = nullptr;
    // Of the latest, with its cure.
    std::string description;
  };

  // Where steps are interpreted, new programs cost little, and are explained only on request.
  static void explain_all_programs();

  explicit Advisor(bool compiles_all);

  // Whether ops should note their lines. That takes time, so they do only while things are new.
  bool wants_lines() const {
    return known_steps_.load(std::memory_order_relaxed) < kStepsToSettle && explains();
  }
  void expect_change() { known_steps_ = 0; }

  // These three only take notes, so the recording lock may be held.
  void note_step(const graph::Step& step, uint64_t ticket, graph::Ending ending, bool is_new);
  void note_sync();
  // That a step ran in pieces, because the replicas' programs differed in this way.
  void note_difference(const std::string& difference);
  // Acts on the notes. It asks for the user's line, so hold no lock.
  void advise();
  // For a line whose reads are explained by another warning.
  void excuse_reads(Line line);

  std::vector<Cause> causes();
  // The latest compilations of a step that had been compiled before, each with its cause and cure.
  std::vector<std::string> recompilations();
  // How often each was noted.
  std::map<std::string, int64_t> differences();

 private:
  static constexpr int kStepsToSettle = 8;

  struct NewProgram {
    std::shared_ptr<const graph::Program> program;
    graph::Ending ending;
    bool is_compiled;
  };

  // One that ended a step, since the last sync.
  struct Read {
    uint64_t ticket;
    Line line = nullptr;
    // Whether later work needed that step's results, and so could have been part of it.
    bool has_cut = false;
  };

  struct Blame {
    Cause cause;
    int64_t repeats = 0;
  };

  bool explains() const;
  void explain(const NewProgram& made, Line end, const Activity& activity,
               std::vector<std::string>& warnings);

  bool is_strict_;
  std::atomic<bool> compiles_new_programs_;
  std::atomic<int> known_steps_ = 0;
  std::atomic<bool> has_notes_ = false;
  std::atomic<bool> has_new_programs_ = false;
  std::mutex mutex_;

  std::vector<NewProgram> new_programs_;
  // The latest, by the line at which they ended.
  std::map<Line, std::deque<std::shared_ptr<const graph::Program>>> programs_;
  // By line, and by the words of the difference without their numbers.
  std::map<std::pair<Line, std::string>, Blame> blames_;
  std::set<Line> told_;
  std::deque<Line> lately_blamed_;
  std::deque<std::string> recompilations_;

  std::deque<Read> reads_;
  // For how many steps in a row each line's read has cut.
  std::map<Line, int> cut_steps_;
  std::set<Line> excused_;
  std::map<std::string, int64_t> differences_;
  std::vector<std::string> warnings_;
};

}  // namespace instep::advice
