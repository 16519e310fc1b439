// Plays two ranks' rounds on a virtual clock, on which a sleeping rank wakes late.
#include <algorithm>

#include "stress.h"
#include "waiting.h"

using namespace paddle_comm;
using namespace std::chrono_literals;

namespace {

struct Rank {
  WaitPolicy policy;
  Clock::time_point now = Clock::time_point{} + 1h;
};

bool falls_asleep(const Rank& rank, Clock::time_point until, bool shares_core = false) {
  for (auto now = rank.now; now < until; now += 10us) {
    if (rank.policy.choose(rank.now, now, shares_core) == WaitPolicy::kSleep) return true;
  }
  return false;
}

// Returns in how many of 100 rounds a rank sleeps, when one starts a second after the other.
int count_sleeps(Clock::duration wake_up) {
  Rank ranks[2];
  ranks[1].now += 1s;
  int sleeps = 0;
  for (int round = 0; round < 100; ++round) {
    Rank &early = ranks[ranks[0].now > ranks[1].now], &late = ranks[&early == ranks];
    const bool slept = falls_asleep(early, late.now);
    if (slept) late.policy.note_woken_peer(late.now);
    early.now = late.now + (slept ? wake_up : 0us) + 5us;
    late.now += 5us;
    sleeps += slept;
  }
  return sleeps;
}

}  // namespace

void stress_waiting() {
  for (const auto wake_up : {50us, 400us, 5000us, 50000us}) {
    expect(count_sleeps(wake_up) == 1, "one late wake-up made the ranks sleep in later rounds");
  }

  Rank rank;
  expect(rank.policy.choose(rank.now, rank.now, true) == WaitPolicy::kYield,
         "a rank spins on the core that its peer needs");
  expect(!falls_asleep(rank, rank.now + 5ms), "a rank sleeps during a peer's short computation");
  rank.policy.note_lost_core(rank.now, rank.now, 1ms);
  expect(falls_asleep(rank, rank.now + 1ms), "a rank stays awake on a core that another wants");
  expect(falls_asleep(rank, rank.now + 10us, true), "a rank yields on a busy core");
  rank.now += 1s;
  expect(!falls_asleep(rank, rank.now + 5ms), "a core counts as shared for ever");
}
