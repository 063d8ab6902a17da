#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "instep/device/generator.h"
#include "instep/device/tape.h"

namespace instep::device {

// Makes a Tape of one call of a step function, while that call runs as usual on the current device.
// It holds no value, so the call's programs are those that it would have had anyway.
class Capture final : private graph::Observer {
 public:
  using Tensors = Tape::Tensors;

  // `reached` are the other tensors that the function can get at, on any device.
  Capture(const Tensors& arguments, const Tensors& reached);
  Capture(const Capture&) = delete;
  Capture& operator=(const Capture&) = delete;
  ~Capture() override;

  // Ends the step and the listening.
  void stop();
  // Whether a backward pass ran.
  bool has_backward() const { return has_backward_; }
  // Whether a storage that the call made is alive, and is not an output's.
  bool has_strays(const Tensors& results) const;
  // Call it after `stop`. It gives nothing if there is an obstacle.
  std::optional<Tape> finish(const Tensors& results);
  // Why the call cannot be replayed. It follows "it ".
  const std::string& obstacle() const { return obstacle_; }

  // The tick at which it began.
  uint64_t start() const { return start_; }
  // The device calls these under its recording lock.
  void note_use(Storage& storage);
  void note_draw(const std::optional<at::Generator>& generator);
  void note_backward() { has_backward_ = true; }
  // And this without it.
  static void note_read(const Storage& storage);

 private:
  template <class T>
  using ByOwner = std::map<std::weak_ptr<T>, int, std::owner_less<>>;

  struct Source {
    at::Generator generator;
    uint64_t seed;
    uint64_t first_offset;
  };

  struct Drawn {
    size_t source;
    uint64_t offset;
    Draw draw;
  };

  void note_launch(const graph::Step& step) override;
  void note_host_task() override;
  void give_up(std::string obstacle);
  void detach();

  int place_of(Storage& storage, Tape::Place::Kind kind);
  int add_register(const std::shared_ptr<graph::Outcome>& outcome, const hlo::Type& type);
  int register_of(const std::shared_ptr<graph::Outcome>& outcome, const hlo::Type& type);
  Tensors outputs_of(const Tensors& results) const;
  void describe_outputs(const Tensors& outputs);
  void describe_writes();
  void describe_draws();

  Device& device_;
  uint64_t start_ = 0;
  Tape tape_;
  std::string obstacle_;
  int64_t constant_bytes_ = 0;
  bool has_backward_ = false;

  // Weak, as are all references to the call's data.
  std::vector<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> inputs_;
  std::vector<std::weak_ptr<Storage>> storages_;  // By place.
  std::vector<std::weak_ptr<Storage>> made_;
  ByOwner<Storage> places_;
  ByOwner<graph::Outcome> registers_;
  std::vector<Source> sources_;
  std::vector<Drawn> draws_;
};

}  // namespace instep::device
