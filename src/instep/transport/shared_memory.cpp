#include "instep/transport/shared_memory.h"

#include <atomic>
#include <bit>
#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <system_error>
#include <thread>

#include "instep/base/text.h"

namespace instep::transport {
namespace {

constexpr size_t kPage = 4096;
constexpr size_t kCacheLine = 64;

using StatusWords = std::array<uint64_t, sizeof(Status) / sizeof(uint64_t)>;

void check(bool succeeded, const std::string& action) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), "Cannot " + action);
}

}  // namespace

// A new file is all zeros, which is the right start for both of these.
struct Segment::Header {
  std::atomic<uint32_t> bell;
  std::atomic<bool> is_asleep;
  // Odd while the status is being written.
  alignas(kCacheLine) std::atomic<uint64_t> version;
  std::array<std::atomic<uint64_t>, std::tuple_size_v<StatusWords>> status;
};

struct Segment::Queue {
  alignas(kCacheLine) std::atomic<uint64_t> sent;
  alignas(kCacheLine) std::atomic<uint64_t> popped;
};

Segment::Segment(int replicas)
    : replicas_(replicas),
      file_(memfd_create("instep", MFD_CLOEXEC)),
      address_{getpid(), file_.get()} {
  static_assert(sizeof(Header) <= kPage);
  check(file_ && fchmod(file_.get(), S_IRUSR | S_IWUSR) == 0 &&
            ftruncate(file_.get(), static_cast<off_t>(total_bytes())) == 0,
        "make shared memory for the replicas");
  // The kernel drops this lock when the process ends, and no forked child inherits it.
  check(lockf(file_.get(), F_TLOCK, 0) == 0, "lock the replicas' shared memory");
  map();
}

Segment::Segment(int replicas, Address address) : replicas_(replicas), address_(address) {
  const std::string path = text("/proc/", address.process, "/fd/", address.descriptor);
  file_ = FileDescriptor(open(path.c_str(), O_RDWR | O_CLOEXEC));
  check(static_cast<bool>(file_), "open another replica's shared memory at " + path);
  map();
}

Segment::~Segment() {
  if (memory_) munmap(memory_, total_bytes());
}

size_t Segment::queue_bytes() const { return kPage + kMessagesInFlight * message_bytes(replicas_); }

size_t Segment::total_bytes() const { return kPage + replicas_ * queue_bytes(); }

void Segment::map() {
  void* memory = mmap(nullptr, total_bytes(), PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(), 0);
  check(memory != MAP_FAILED, "map the replicas' shared memory");
  memory_ = static_cast<std::byte*>(memory);
}

bool Segment::is_owner_alive() const {
  return address_.process == getpid() || lockf(file_.get(), F_TEST, 0) != 0;
}

void Segment::publish(const Status& status) {
  const auto words = std::bit_cast<StatusWords>(status);
  ++header().version;
  for (size_t i = 0; i < words.size(); ++i)
    header().status[i].store(words[i], std::memory_order_release);
  ++header().version;
}

Status Segment::status() const {
  // The writer may have died half way, so do not wait for it for ever.
  for (int attempt = 0; attempt < 100; ++attempt, std::this_thread::yield()) {
    const uint64_t version = header().version;
    StatusWords words;
    for (size_t i = 0; i < words.size(); ++i)
      words[i] = header().status[i].load(std::memory_order_acquire);
    if (version % 2 == 0 && header().version == version) return std::bit_cast<Status>(words);
  }
  return {};
}

void Segment::ring() {
  if (!header().is_asleep) return;
  ++header().bell;
  syscall(SYS_futex, &header().bell, FUTEX_WAKE, 1, nullptr, nullptr, 0);
}

void Segment::sleep(std::chrono::milliseconds longest, const std::function<bool()>& is_ready) {
  const uint32_t rung = header().bell;
  header().is_asleep = true;
  const timespec timeout{.tv_sec = longest.count() / 1000,
                         .tv_nsec = longest.count() % 1000 * 1'000'000};
  if (!is_ready()) syscall(SYS_futex, &header().bell, FUTEX_WAIT, rung, &timeout, nullptr, 0);
  header().is_asleep = false;
}

Segment::Queue& Segment::queue_to(int ordinal) const {
  return *reinterpret_cast<Queue*>(memory_ + kPage + ordinal * queue_bytes());
}

std::byte* Segment::message(int ordinal, uint64_t number) const {
  return reinterpret_cast<std::byte*>(&queue_to(ordinal)) + kPage +
         number % kMessagesInFlight * message_bytes(replicas_);
}

namespace {

class SharedMemoryChannel final : public Channel {
 public:
  SharedMemoryChannel(std::shared_ptr<Segment> own, int own_ordinal, Segment::Address peer,
                      int peer_ordinal, int replicas)
      : own_(std::move(own)),
        peer_(replicas, peer),
        own_ordinal_(own_ordinal),
        peer_ordinal_(peer_ordinal),
        outgoing_(own_->queue_to(peer_ordinal)),
        incoming_(peer_.queue_to(own_ordinal)) {}

  std::byte* room() override {
    const uint64_t sent = outgoing_.sent;
    return sent - outgoing_.popped < kMessagesInFlight ? own_->message(peer_ordinal_, sent)
                                                       : nullptr;
  }

  void send(size_t /*bytes*/) override {
    ++outgoing_.sent;
    peer_.ring();
  }

  const std::byte* peek() override {
    const uint64_t popped = incoming_.popped;
    return popped < incoming_.sent ? peer_.message(own_ordinal_, popped) : nullptr;
  }

  void pop() override {
    // The peer can be waiting for room only if it had none.
    if (++incoming_.popped + kMessagesInFlight - 1 <= incoming_.sent) peer_.ring();
  }

  Status status() override {
    const bool is_alive = peer_.is_owner_alive();
    Status status = peer_.status();
    if (!is_alive && !status.is_final()) status.state = Status::State::kDead;
    return status;
  }

  void close() override { peer_.ring(); }

 private:
  std::shared_ptr<Segment> own_;
  Segment peer_;
  int own_ordinal_;
  int peer_ordinal_;
  Segment::Queue& outgoing_;
  Segment::Queue& incoming_;
};

}  // namespace

std::unique_ptr<Channel> shared_memory_channel(std::shared_ptr<Segment> own, int own_ordinal,
                                               Segment::Address peer, int peer_ordinal,
                                               int replicas) {
  return std::make_unique<SharedMemoryChannel>(std::move(own), own_ordinal, peer, peer_ordinal,
                                               replicas);
}

}  // namespace instep::transport
