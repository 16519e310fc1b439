#include "peers.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

#include "errors.h"

namespace paddle_comm {
namespace {

// How often a sleeping rank checks for a dead peer, a fault or an interrupt.
constexpr timespec kPollInterval = {0, 50'000'000};

void futex(std::atomic<uint32_t>& word, int op, uint32_t value, const timespec* timeout = nullptr) {
  syscall(SYS_futex, &word, op, value, timeout, nullptr, 0);
}

}  // namespace

void Signal::wake() { futex(value, FUTEX_WAKE, INT_MAX); }

void Signal::sleep_while(uint32_t seen) {
  sleepers.fetch_add(1);
  if (value.load() == seen) futex(value, FUTEX_WAIT, seen, &kPollInterval);
  sleepers.fetch_sub(1);
}

void cpu_relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// It starts as zeros, and each rank's process id follows it.
struct Peers::Fault {
  enum State : uint32_t { kNone, kWriting, kWritten };
  std::atomic<State> state;
  char cause[1024];
};

size_t Peers::bytes(int size) {
  return ((sizeof(Fault) + size * sizeof(int)) / kPageBytes + 1) * kPageBytes;
}

Peers::Peers(std::shared_ptr<Segment> segment, Membership membership)
    : segment_(std::move(segment)), member_(std::move(membership)) {
  if (member_.size() > 1) segment_->mark_alive(member_.rank);
  pid(member_.rank).store(getpid());
}

Peers::Fault& Peers::fault() const { return *reinterpret_cast<Fault*>(segment_->data()); }

std::atomic<int>& Peers::pid(int peer) const {
  return reinterpret_cast<std::atomic<int>*>(segment_->data() + sizeof(Fault))[peer];
}

bool Peers::is_gone(int peer) const {
  return !segment_->is_alive(peer) || is_exiting(pid(peer).load());
}

void Peers::throw_if_failed() const {
  if (fault().state.load(std::memory_order_acquire) == Fault::kWritten) {
    throw CommError(fault().cause);
  }
  if (has_failed_.load(std::memory_order_acquire)) throw CommError(failure_);
}

void Peers::record_fault(const std::string& cause) {
  std::call_once(failing_, [&] {
    failure_ = cause;
    has_failed_.store(true, std::memory_order_release);
  });
  auto none = Fault::kNone;
  if (fault().state.compare_exchange_strong(none, Fault::kWriting)) {
    cause.copy(fault().cause, sizeof fault().cause - 1);
    fault().state.store(Fault::kWritten, std::memory_order_release);
  }
}

void Peers::fail(const std::string& cause) {
  throw_if_failed();  // an earlier fault explains this one
  record_fault(cause);
  throw CommError(cause);
}

}  // namespace paddle_comm
