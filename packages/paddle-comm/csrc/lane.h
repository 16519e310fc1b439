// A thread that runs jobs in the order of their submission, as a GPU's stream runs kernels.
#pragma once

#include <functional>
#include <future>
#include <memory>

#include "membership.h"

namespace paddle_comm {

// It holds the job's exception, if any. An empty one stands for a job that is already done.
using Done = std::shared_future<void>;

bool is_done(const Done& done);
// Throws the job's exception, or `Interrupted`.
void await(const Done& done, WaitHooks& hooks);

// The thread starts with the first job, and outlives the lane until it has run the last one.
class Lane {
 public:
  Lane();
  Lane(const Lane&) = delete;
  Lane& operator=(const Lane&) = delete;
  ~Lane();

  Done submit(std::function<void()> job);
  bool is_idle() const;
  // Waits for the jobs that have been submitted.
  void drain(WaitHooks& hooks) const;

 private:
  struct State;
  static void serve(State& state);

  std::shared_ptr<State> state_;
};

// Returns a number that is one higher in a forked child than in its parent.
unsigned fork_generation();

}  // namespace paddle_comm
