// A rank's place in its group, and its say in how it waits.
#pragma once

#include <cstdio>
#include <string>
#include <vector>

namespace paddle_comm {

// Lets the embedding program release its locks during a wait, and interrupt the wait.
struct WaitHooks {
  virtual ~WaitHooks() = default;
  virtual void before_long_wait() {}
  virtual bool is_interrupted() { return false; }
};

struct Membership {
  int rank;                // within the group
  std::vector<int> ranks;  // each member's global rank, for messages
  double timeout_seconds;

  int size() const { return static_cast<int>(ranks.size()); }
  std::string name(int peer) const { return "rank " + std::to_string(ranks[peer]); }
  std::string own_name() const { return name(rank); }
  std::string within_timeout() const {
    char seconds[32];
    std::snprintf(seconds, sizeof seconds, "%g", timeout_seconds);
    return std::string("within the timeout of ") + seconds + " s";
  }
};

}  // namespace paddle_comm
