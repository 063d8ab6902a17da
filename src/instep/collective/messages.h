#pragma once

#include <functional>

#include "instep/collective/collective.h"

namespace instep::collective {

// Sends and receives that run together, so that their order among themselves cannot deadlock.
class Messages {
 public:
  explicit Messages(std::string name) : name_(std::move(name)) {}

  const std::string& name() const { return name_; }
  // It sends the values that the tensor has now.
  void send(const at::Tensor& tensor, int64_t ordinal, int64_t tag);
  void receive(const at::Tensor& tensor, int64_t ordinal, int64_t tag);
  // How many have been posted. Each has the count before it as its number.
  int64_t count() const { return count_; }

  void run();
  // Each of these runs all the sends, so a receive that nobody needs yet holds up none.
  // The receives numbered from `first` to `end`, and those before them from the same senders.
  void run_for(int64_t first, int64_t end);
  // The receives from these senders.
  void run_for(const Group& senders);

 private:
  struct Message {
    at::Tensor tensor;
    int64_t peer;
    int64_t tag;
    bool is_send;
    int64_t number;
    Line line;
  };

  void post(const at::Tensor& tensor, int64_t peer, int64_t tag, bool is_send);
  void run_if(const std::function<bool(const Message&)>& is_needed);
  // They are on one device.
  void exchange(std::span<const Message> messages) const;

  std::string name_;
  std::vector<Message> pending_;
  int64_t count_ = 0;
};

// Writes a collective's result as c10d does: in place, unseen by autograd.
void overwrite(const at::Tensor& destination, const at::Tensor& result);

}  // namespace instep::collective
