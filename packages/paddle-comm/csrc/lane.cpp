#include "lane.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "errors.h"

namespace paddle_comm {

bool is_done(const Done& done) {
  return !done.valid() || done.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

void await(const Done& done, WaitHooks& hooks) {
  constexpr auto kPollInterval = std::chrono::milliseconds(50);
  if (!is_done(done)) {
    hooks.before_long_wait();
    while (done.wait_for(kPollInterval) != std::future_status::ready) {
      if (hooks.is_interrupted()) throw Interrupted{};
    }
  }
  if (done.valid()) done.get();
}

struct Lane::State {
  struct Job {
    std::function<void()> run;
    std::promise<void> done;
  };

  const unsigned generation = fork_generation();
  std::atomic<int> unfinished{0};
  std::mutex mutex;  // guards the rest
  std::condition_variable changed;
  std::deque<Job> jobs;
  Done last;
  bool is_closed = false;
};

Lane::Lane() : state_(std::make_shared<State>()) {}

Lane::~Lane() {
  if (state_->generation != fork_generation()) {
    // The thread is the parent's. It may have held the mutex, or waited on the condition.
    new std::shared_ptr<State>(std::move(state_));
    return;
  }
  const std::lock_guard lock(state_->mutex);
  state_->is_closed = true;
  state_->changed.notify_one();
}

Done Lane::submit(std::function<void()> job) {
  const std::lock_guard lock(state_->mutex);
  if (!state_->last.valid()) std::thread([state = state_] { serve(*state); }).detach();
  state_->jobs.push_back({std::move(job), {}});
  state_->unfinished.fetch_add(1);
  state_->changed.notify_one();
  return state_->last = state_->jobs.back().done.get_future().share();
}

bool Lane::is_idle() const { return state_->unfinished.load() == 0; }

void Lane::drain(WaitHooks& hooks) const {
  if (is_idle()) return;
  std::unique_lock lock(state_->mutex);
  const Done last = state_->last;
  lock.unlock();
  await(last, hooks);
}

void Lane::serve(State& state) {
  for (;;) {
    std::unique_lock lock(state.mutex);
    state.changed.wait(lock, [&] { return state.is_closed || !state.jobs.empty(); });
    if (state.jobs.empty()) return;
    State::Job job = std::move(state.jobs.front());
    state.jobs.pop_front();
    lock.unlock();

    std::exception_ptr error;
    try {
      job.run();
    } catch (...) {
      error = std::current_exception();
    }
    job.run = nullptr;  // its tensors are released before anyone learns that it is done
    state.unfinished.fetch_sub(1);
    error ? job.done.set_exception(error) : job.done.set_value();
  }
}

unsigned fork_generation() {
  static unsigned forks = 0;
  [[maybe_unused]] static const int hooked = pthread_atfork(nullptr, nullptr, [] { ++forks; });
  return forks;
}

}  // namespace paddle_comm
