// How a rank waits for a peer: it spins, then offers its core to other threads, and then sleeps.
//
// Sleeping is the last resort, because a virtual machine's core can take milliseconds to wake. A
// rank that gives up on a peer which is still waking goes to sleep in its turn, and from then on
// the two take turns to sleep in every round.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

#include "membership.h"

namespace paddle_comm {

using Clock = std::chrono::steady_clock;

// One thread's choice of how to go on waiting. It makes no system call, so a test can drive it.
class WaitPolicy {
 public:
  enum Action { kSpin, kYield, kSleep };

  // A peer that `shares_core` with this thread cannot run while it spins.
  Action choose(Clock::time_point start, Clock::time_point now, bool shares_core) const;

  void note_woken_peer(Clock::time_point now) { woke_peer_at_ = now; }
  // Another thread ran for `lost` when this one yielded, in the wait that began at `start`.
  void note_lost_core(Clock::time_point start, Clock::time_point now, Clock::duration lost);

 private:
  Clock::time_point woke_peer_at_{}, shared_until_{}, lost_in_wait_{};
  Clock::duration lost_{};
};

// The part of one wait that comes before sleeping.
class Spin {
 public:
  explicit Spin(WaitHooks& hooks) : hooks_(hooks) {}

  // Polls for a microsecond or so. Returns whether `is_ready` came true.
  template <class Ready>
  static bool poll(Ready is_ready) {
    for (int polls = 0; polls < 32; ++polls) {
      if (is_ready()) return true;
      relax();
    }
    return false;
  }
  // Call it after each `poll` that fails. Returns false once it is time to sleep.
  bool may_continue(bool shares_core);

 private:
  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  WaitHooks& hooks_;
  Clock::time_point start_{};
};

// A counter in shared memory, on which other ranks can sleep.
struct Signal {
  std::atomic<uint32_t> value;
  std::atomic<uint32_t> sleepers;

  // These accesses are sequentially consistent, like those in `sleep_while`. Either this rank sees
  // the sleeper, or the sleeper sees the new value.
  void post(uint32_t next) {
    value.store(next);
    if (sleepers.load()) wake();
  }
  // Returns once the value has changed, or when it is time to check for a fault or an interrupt.
  void sleep_while(uint32_t seen);

 private:
  void wake();
};

// Measures a stall, leaving out the time in which this process was suspended too.
class StallTimer {
 public:
  // Call it at least every 50 ms. A much longer gap is a suspension.
  bool exceeds(double seconds);

 private:
  Clock::time_point last_ = Clock::now();
  std::chrono::duration<double> waited_{};
};

}  // namespace paddle_comm
