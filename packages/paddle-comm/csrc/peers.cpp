#include "peers.h"

#include <sched.h>
#include <unistd.h>

#include "errors.h"

namespace paddle_comm {

// It starts as zeros, and each rank's `Process` follows it.
struct Peers::Fault {
  enum State : uint32_t { kNone, kWriting, kWritten };
  std::atomic<State> state;
  char cause[1024];
};

struct Peers::Process {
  std::atomic<int> id;
  std::atomic<int> core;  // counted from 1, so that 0 is none yet
};

size_t Peers::bytes(int size) {
  return ((sizeof(Fault) + size * sizeof(Process)) / kPageBytes + 1) * kPageBytes;
}

Peers::Peers(std::shared_ptr<Segment> segment, Membership membership)
    : segment_(std::move(segment)), member_(std::move(membership)) {
  if (member_.size() > 1) segment_->mark_alive(member_.rank);
  process(member_.rank).id.store(getpid());
}

Peers::Fault& Peers::fault() const { return *reinterpret_cast<Fault*>(segment_->data()); }

Peers::Process& Peers::process(int peer) const {
  return reinterpret_cast<Process*>(segment_->data() + sizeof(Fault))[peer];
}

bool Peers::is_gone(int peer) const {
  return !segment_->is_alive(peer) || is_exiting(process(peer).id.load());
}

void Peers::note_own_core() {
  std::atomic<int>& last = process(member_.rank).core;
  // Writing only a change keeps the line in every rank's cache.
  if (const int core = sched_getcpu() + 1; last.load(std::memory_order_relaxed) != core) {
    last.store(core, std::memory_order_relaxed);
  }
}

bool Peers::shares_core(int peer) const {
  const int core = process(peer).core.load(std::memory_order_relaxed);
  return core != 0 && core == process(member_.rank).core.load(std::memory_order_relaxed);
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
