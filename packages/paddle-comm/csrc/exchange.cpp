#include "exchange.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <climits>
#include <cstdio>

#include "errors.h"

namespace paddle_comm {
namespace {

using Clock = std::chrono::steady_clock;

constexpr size_t kPageBytes = 4096;
constexpr size_t kRankBytes = kPageBytes + 2 * Exchange::kBufferBytes;
// Several times the cost of being woken, so that ranks that are nearly in step never sleep.
constexpr auto kSpinTime = std::chrono::microseconds(300);
// How often a sleeper looks for a dead peer, a fault or an interrupt.
constexpr timespec kNap = {0, 50'000'000};

void futex(std::atomic<uint32_t>& word, int op, uint32_t value, const timespec* timeout = nullptr) {
  syscall(SYS_futex, &word, op, value, timeout, nullptr, 0);
}

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

// The segment is a page for the Fault and then, for each rank, a Mailbox page and two buffers.
// All of them start as zeros.
struct alignas(128) Exchange::Post {
  std::atomic<uint32_t> round;
  std::atomic<uint32_t> sleepers;
  Call call;
};

struct Exchange::Mailbox {
  Post posts[2];
  std::atomic<int> cpu;  // where the rank last ran
};

struct Exchange::Fault {
  enum State : uint32_t { kNone, kWriting, kWritten };
  std::atomic<State> state;
  char cause[1024];
};

Call::Call(Collective collective, const Tensor* tensor) : collective(collective) {
  if (!tensor) return;
  dtype = tensor->dtype;
  ndim = tensor->ndim;
  std::copy_n(tensor->shape, ndim, shape);
}

bool Call::matches(const Call& other) const {
  return collective == other.collective && dtype.code == other.dtype.code &&
         dtype.bits == other.dtype.bits &&
         std::equal(shape, shape + ndim, other.shape, other.shape + other.ndim);
}

std::string Call::describe() const {
  static const char* const names[] = {"all_reduce", "Paddle's all_reduce", "all_to_all", "barrier"};
  std::string text = names[static_cast<int>(collective)];
  if (collective == Collective::kBarrier) return text;
  text += " on " + dtype.name() + "[";
  for (int dim = 0; dim < ndim; ++dim) text += (dim ? ", " : "") + std::to_string(shape[dim]);
  return text + "]";
}

size_t Exchange::segment_bytes(int size) { return kPageBytes + size * kRankBytes; }

Exchange::Exchange(std::unique_ptr<Segment> segment, Membership membership)
    : segment_(std::move(segment)), member_(std::move(membership)) {
  segment_->attend(rank());
}

Exchange::Fault& Exchange::fault() const { return *reinterpret_cast<Fault*>(segment_->data()); }

Exchange::Mailbox& Exchange::mailbox(int peer) const {
  return *reinterpret_cast<Mailbox*>(segment_->data() + kPageBytes + peer * kRankBytes);
}

Exchange::Post& Exchange::post(int peer) const { return mailbox(peer).posts[round_ % 2]; }

std::byte* Exchange::buffer(int peer, uint32_t round) const {
  return reinterpret_cast<std::byte*>(&mailbox(peer)) + kPageBytes + round % 2 * kBufferBytes;
}

bool Exchange::has_posted(int peer) const {
  return post(peer).round.load(std::memory_order_acquire) == round_;
}

std::string Exchange::name(int peer) const { return "rank " + std::to_string(member_.ranks[peer]); }

void Exchange::round(const Call* call) {
  throw_if_failed();
  ++round_;
  const int cpu = sched_getcpu();
  if (auto& last = mailbox(rank()).cpu; last.load(std::memory_order_relaxed) != cpu) {
    last.store(cpu, std::memory_order_relaxed);
  }

  Post& mine = post(rank());
  if (call) mine.call = *call;
  // Sequentially consistent, as in sleep_for: this sees the sleeper, or the sleeper sees this.
  mine.round.store(round_);
  if (mine.sleepers.load()) futex(mine.round, FUTEX_WAKE, INT_MAX);

  for (int peer = 0; peer < size(); ++peer) {
    if (!has_posted(peer) && !spin_for(peer, cpu)) sleep_for(peer);
  }
  if (call) check_calls();
}

bool Exchange::spin_for(int peer, int cpu) const {
  Clock::time_point deadline{};
  for (;;) {
    // A rank that is still to post, and needs this core, cannot run while we spin.
    for (int other = peer; other < size(); ++other) {
      const bool here = mailbox(other).cpu.load(std::memory_order_relaxed) == cpu;
      if (here && !has_posted(other)) return false;
    }
    for (int spins = 0; spins < 64; ++spins) {
      if (has_posted(peer)) return true;
      relax();
    }
    if (deadline == Clock::time_point{}) deadline = Clock::now() + kSpinTime;
    if (Clock::now() > deadline) return false;
  }
}

void Exchange::sleep_for(int peer) {
  Post& theirs = post(peer);
  const auto start = Clock::now();
  for (;;) {
    theirs.sleepers.fetch_add(1);
    if (const uint32_t seen = theirs.round.load(); seen != round_) {
      futex(theirs.round, FUTEX_WAIT, seen, &kNap);
    }
    theirs.sleepers.fetch_sub(1);
    if (has_posted(peer)) return;

    if (member_.is_interrupted()) {
      record_fault(name(rank()) + " was interrupted in a collective");
      throw Interrupted{};
    }
    throw_if_failed();
    for (int other = peer; other < size(); ++other) {
      // In this order: a rank may post its last round and then leave.
      if (!segment_->is_attended(other) && !has_posted(other)) {
        fail(name(other) + " died, or closed the communicator, before joining this collective");
      }
    }
    if (std::chrono::duration<double>(Clock::now() - start).count() > member_.timeout_seconds) {
      char seconds[32];
      std::snprintf(seconds, sizeof seconds, "%g", member_.timeout_seconds);
      fail(name(peer) + " did not join this collective within the timeout of " + seconds + " s");
    }
  }
}

void Exchange::check_calls() {
  const Call& first = post(0).call;
  for (int peer = 1; peer < size(); ++peer) {
    if (const Call& other = post(peer).call; !other.matches(first)) {
      fail("the ranks disagree: " + name(0) + " called " + first.describe() + ", and " +
           name(peer) + " called " + other.describe());
    }
  }
}

void Exchange::throw_if_failed() const {
  if (fault().state.load(std::memory_order_acquire) == Fault::kWritten) {
    throw CommError(fault().cause);
  }
  if (!failure_.empty()) throw CommError(failure_);
}

void Exchange::record_fault(const std::string& cause) {
  failure_ = cause;
  auto none = Fault::kNone;
  if (fault().state.compare_exchange_strong(none, Fault::kWriting)) {
    cause.copy(fault().cause, sizeof fault().cause - 1);
    fault().state.store(Fault::kWritten, std::memory_order_release);
  }
}

void Exchange::fail(const std::string& cause) {
  throw_if_failed();  // an earlier fault explains this one
  record_fault(cause);
  throw CommError(cause);
}

}  // namespace paddle_comm
