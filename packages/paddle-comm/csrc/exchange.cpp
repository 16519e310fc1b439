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
// The slots must fit in a core's own cache, together with the current chunk of the tensor.
constexpr size_t kMaxSlotBytes = 128 << 10;
constexpr size_t kSlotBytesPerRank = 2 << 20;

constexpr auto kLongWaitThreshold = std::chrono::microseconds(20);
// This is several times the cost of a wake-up, so that ranks that are nearly in step never sleep.
constexpr auto kSpinTime = std::chrono::microseconds(300);
// How often a sleeping rank checks for a dead peer, a fault or an interrupt.
constexpr timespec kPollInterval = {0, 50'000'000};

size_t slot_bytes_for(int size) {
  const size_t share = kSlotBytesPerRank / std::max(size - 1, 1) / kLineBytes * kLineBytes;
  return std::clamp(share, kLineBytes, kMaxSlotBytes);
}

void futex(std::atomic<uint32_t>& word, int op, uint32_t value, const timespec* timeout = nullptr) {
  syscall(SYS_futex, &word, op, value, timeout, nullptr, 0);
}

void cpu_relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

// The segment is a page for the Fault, a page for each rank's Mailbox, and then the slots. All of
// them start as zeros.
struct alignas(128) Exchange::Post {
  std::atomic<uint32_t> round;
  std::atomic<uint32_t> sleepers;
  Call call;
};

struct Exchange::Mailbox {
  // The two posts alternate. A rank posts round n + 2 only after every peer has finished round n.
  Post posts[2];
  std::atomic<int> cpu;  // where the rank last ran
  std::atomic<int> pid;
};

struct Exchange::Fault {
  enum State : uint32_t { kNone, kWriting, kWritten };
  std::atomic<State> state;
  char cause[1024];
};

size_t Exchange::segment_bytes(int size) {
  return kPageBytes + size * (kPageBytes + (size - 1) * slot_bytes_for(size));
}

Exchange::Exchange(std::shared_ptr<Segment> segment, Membership membership, WaitHooks& hooks)
    : segment_(std::move(segment)),
      member_(std::move(membership)),
      hooks_(hooks),
      slot_bytes_(slot_bytes_for(size())),
      slots_(segment_->data() + (1 + size()) * kPageBytes) {
  if (size() > 1) segment_->mark_alive(rank());
  mailbox(rank()).pid.store(getpid());
}

Exchange::Fault& Exchange::fault() const { return *reinterpret_cast<Fault*>(segment_->data()); }

Exchange::Mailbox& Exchange::mailbox(int peer) const {
  return *reinterpret_cast<Mailbox*>(segment_->data() + (1 + peer) * kPageBytes);
}

Exchange::Post& Exchange::post(int peer) const { return mailbox(peer).posts[round_ % 2]; }

bool Exchange::has_posted(int peer) const {
  return peer == rank() || post(peer).round.load(std::memory_order_acquire) == round_;
}

std::string Exchange::rank_name(int peer) const {
  return "rank " + std::to_string(member_.ranks[peer]);
}

void Exchange::round(const Call* call) {
  throw_if_failed();
  ++round_;
  const int cpu = sched_getcpu();
  if (auto& last = mailbox(rank()).cpu; last.load(std::memory_order_relaxed) != cpu) {
    last.store(cpu, std::memory_order_relaxed);
  }

  Post& mine = post(rank());
  if (call) call->copy_to(mine.call);
  // These accesses are sequentially consistent, like those in sleep_for. Either this rank sees the
  // sleeper, or the sleeper sees the new round.
  mine.round.store(round_);
  if (mine.sleepers.load()) futex(mine.round, FUTEX_WAKE, INT_MAX);

  bool agreed = true;
  for (int peer = 0; peer < size(); ++peer) {
    if (peer == rank()) continue;
    if (!has_posted(peer) && !spin_for(peer, cpu)) sleep_for(peer);
    if (call && !call->matches(post(peer).call)) agreed = false;
  }
  if (!agreed) fail_on_mismatch();
}

bool Exchange::spin_for(int peer, int cpu) const {
  Clock::time_point start{};
  for (;;) {
    // Do not spin on the core of a rank that has yet to post, since that rank could not run.
    for (int other = peer; other < size(); ++other) {
      const bool here = mailbox(other).cpu.load(std::memory_order_relaxed) == cpu;
      if (here && !has_posted(other)) return false;
    }
    for (int spins = 0; spins < 64; ++spins) {
      if (has_posted(peer)) return true;
      cpu_relax();
    }
    const auto now = Clock::now();
    if (start == Clock::time_point{}) start = now;
    if (now - start > kLongWaitThreshold) hooks_.before_long_wait();
    if (now - start > kSpinTime) return false;
  }
}

void Exchange::sleep_for(int peer) {
  hooks_.before_long_wait();
  Post& theirs = post(peer);
  const auto start = Clock::now();
  for (;;) {
    theirs.sleepers.fetch_add(1);
    if (const uint32_t seen = theirs.round.load(); seen != round_) {
      futex(theirs.round, FUTEX_WAIT, seen, &kPollInterval);
    }
    theirs.sleepers.fetch_sub(1);
    if (has_posted(peer)) return;

    if (hooks_.is_interrupted()) {
      record_fault(rank_name(rank()) + " was interrupted in a collective");
      throw Interrupted{};
    }
    throw_if_failed();
    for (int other = 0; other < size(); ++other) {
      if (other == rank()) continue;
      const bool gone = !segment_->is_alive(other) || is_exiting(mailbox(other).pid.load());
      // Check the posts again, since a rank may exit once every rank has posted its last round.
      if (gone && !has_posted(other)) {
        fail(rank_name(other) +
             " died, or closed the communicator, before joining this collective");
      }
      if (gone && !has_posted(peer))
        fail(rank_name(other) + " died while waiting for " + rank_name(peer));
    }
    if (std::chrono::duration<double>(Clock::now() - start).count() > member_.timeout_seconds) {
      std::string late = rank_name(peer);
      for (int other = peer + 1; other < size(); ++other) {
        if (!has_posted(other)) late += " and " + rank_name(other);
      }
      char seconds[32];
      std::snprintf(seconds, sizeof seconds, "%g", member_.timeout_seconds);
      fail(late + " did not join this collective within the timeout of " + seconds + " s");
    }
  }
}

// Compares each call with the first rank's, so that every rank reports the same message.
void Exchange::fail_on_mismatch() {
  const Call& first = post(0).call;
  for (int peer = 1; peer < size(); ++peer) {
    if (const Call& other = post(peer).call; !other.matches(first)) {
      fail("the ranks disagree: " + rank_name(0) + " called " + first.describe() + ", and " +
           rank_name(peer) + " called " + other.describe());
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
  if (failure_.empty()) failure_ = cause;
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
