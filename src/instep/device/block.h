#pragma once

#include <map>
#include <optional>
#include <unordered_map>

#include "instep/device/bounds.h"
#include "instep/lower/arguments.h"

namespace instep::device {

// The ops of a graph that torch.compile has traced, in a form that joins a step at once, without
// Python or the dispatcher. The graph must be pure: its ops follow from its inputs' layouts alone.
class Block {
 public:
  using Tensors = std::vector<at::Tensor>;

  // All about a graph's inputs, and the device, that its recording depends on. It is empty if
  // one holds a part, which a block would have to join.
  static Key signature_of(const Tensors& inputs);

  // The inputs must have the signature of those that it was recorded with.
  Tensors append(const Tensors& inputs) const;

 private:
  friend class BlockRecorder;

  static constexpr int kNone = -1;

  // Indices that are an input's, and so may be on the host.
  struct InputBounds {
    size_t input;
    TensorView view;
    lower::Bounds bounds;
  };

  // Registers number the values: first the inputs', then constants and results as they come.
  struct Node {
    std::shared_ptr<const lower::Plan> plan;
    std::vector<int> operands;
    std::vector<graph::Number> numbers;
    int first_result;
    std::vector<InputBounds> bounds;
    Line line;
  };

  // A storage that the graph made for its outputs.
  struct Made {
    int64_t bytes;
    int value;
  };

  struct Output {
    // It shows the storage of an input, or else one that was made.
    int input = kNone;
    int made = kNone;
    bool is_the_input = false;
    TensorView view;
  };

  bool append_nodes(const Tensors& inputs, std::vector<graph::ValuePtr>& values) const;

  // Null but for constants.
  std::vector<graph::ValuePtr> registers_;
  // For each register, the node after which it is dropped, as the graph would drop it.
  std::vector<size_t> last_uses_;
  std::vector<Node> nodes_;
  std::vector<Made> made_;
  std::vector<Output> outputs_;
};

// Makes a Block of the ops that this thread records while it lives. They run as usual.
class BlockRecorder {
 public:
  explicit BlockRecorder(Block::Tensors inputs);
  BlockRecorder(const BlockRecorder&) = delete;
  BlockRecorder& operator=(const BlockRecorder&) = delete;
  ~BlockRecorder() { give_up(); }

  // This thread's, or null.
  static BlockRecorder*& current();

  // For a graph that reads data on the host, or does anything else that a block could not.
  void give_up();
  // Called under the recording lock, before the op's writes.
  void note(std::shared_ptr<const lower::Plan> plan, const lower::Arguments& arguments,
            std::span<const graph::ValuePtr> operands, std::span<const graph::Number> numbers,
            std::span<const graph::ValuePtr> results, Line line);
  // Nothing if it has given up.
  std::optional<Block> finish(const Block::Tensors& outputs);

 private:
  int register_of(const graph::ValuePtr& value);
  int input_showing(const at::Tensor& tensor) const;

  Block::Tensors inputs_;
  std::vector<uint64_t> last_writes_;
  // Weak, so that the step keeps no more outputs than it would have.
  std::map<std::weak_ptr<graph::Value>, int, std::owner_less<>> registers_;
  Block block_;
};

}  // namespace instep::device
