#include "waiting.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <utility>

namespace paddle_comm {
namespace {

using namespace std::chrono_literals;

constexpr auto kLongWait = 20us;
// A yield can cost a whole time slice, so ranks that are nearly in step never make one.
constexpr auto kSpinTime = 100us;
// For how long a core that no other thread wants stays awake, and for how long after a wake-up.
constexpr auto kPatience = 10ms, kWakeUpPatience = 100ms;
// A core counts as shared once other threads have taken this much of one wait. For a while, the
// rank then sleeps without yielding, since the scheduler favours a thread that wakes.
constexpr auto kSharedCoreLoss = 250us;
constexpr auto kSharedCoreMemory = 100ms;
constexpr auto kSharedCoreWakeUpPatience = 300us;

// How often a sleeping rank checks for a dead peer, a fault or an interrupt.
constexpr timespec kPollInterval = {0, 50'000'000};
constexpr auto kLongestGap = 200ms;

thread_local WaitPolicy policy;

void futex(std::atomic<uint32_t>& word, int op, uint32_t value, const timespec* timeout = nullptr) {
  syscall(SYS_futex, &word, op, value, timeout, nullptr, 0);
}

long count_preemptions() {
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  return usage.ru_nivcsw;
}

// Returns whether another thread ran. The clock cannot tell, since a hypervisor takes time too.
bool yield_core() {
  const long before = count_preemptions();
  sched_yield();
  return count_preemptions() != before;
}

}  // namespace

// Ranks on one core yield to each other, and do not sleep. Both then stay runnable, so the kernel
// moves one of them if another core is free.
WaitPolicy::Action WaitPolicy::choose(Clock::time_point start, Clock::time_point now,
                                      bool shares_core) const {
  if (!shares_core && now - start < kSpinTime) return kSpin;
  if (now < shared_until_) {
    return !shares_core && now - woke_peer_at_ < kSharedCoreWakeUpPatience ? kSpin : kSleep;
  }
  return now - start < kPatience || now - woke_peer_at_ < kWakeUpPatience ? kYield : kSleep;
}

void WaitPolicy::note_lost_core(Clock::time_point start, Clock::time_point now,
                                Clock::duration lost) {
  if (std::exchange(lost_in_wait_, start) != start) lost_ = {};
  lost_ += lost;
  if (lost_ > kSharedCoreLoss) shared_until_ = now + kSharedCoreMemory;
}

bool Spin::may_continue(bool shares_core) {
  const auto now = Clock::now();
  if (start_ == Clock::time_point{}) start_ = now;
  if (now - start_ > kLongWait) hooks_.before_long_wait();
  const WaitPolicy::Action action = policy.choose(start_, now, shares_core);
  if (action == WaitPolicy::kYield && yield_core()) {
    const auto back = Clock::now();
    policy.note_lost_core(start_, back, back - now);
  }
  return action != WaitPolicy::kSleep;
}

void Signal::wake() {
  futex(value, FUTEX_WAKE, INT_MAX);
  policy.note_woken_peer(Clock::now());
}

void Signal::sleep_while(uint32_t seen) {
  sleepers.fetch_add(1);
  if (value.load() == seen) futex(value, FUTEX_WAIT, seen, &kPollInterval);
  sleepers.fetch_sub(1);
}

bool StallTimer::exceeds(double seconds) {
  const auto now = Clock::now();
  waited_ += std::min<Clock::duration>(now - std::exchange(last_, now), kLongestGap);
  return waited_.count() > seconds;
}

}  // namespace paddle_comm
