#include "scheduler.h"

namespace paddle_comm {
namespace {

void run_job(const Scheduler::Job& job, Transport& transport, std::mutex& running) {
  const std::lock_guard lock(running);
  try {
    job(transport);
  } catch (const std::bad_alloc&) {
    transport.record_fault(transport.member().own_name() + " ran out of memory in a collective");
    throw;
  }
}

}  // namespace

Scheduler::Scheduler(std::shared_ptr<Transport> transport, WaitHooks& hooks)
    : transport_(std::move(transport)),
      member_(transport_->member()),
      hooks_(hooks),
      receives_(member().size()) {}

Done Scheduler::run(Stream& stream, Job job, bool blocking) {
  check_usable();
  if (blocking && transport_->is_interruptible() && stream.lane.is_idle()) {
    run_job(job, *transport_, *stream.running);
    return {};
  }
  const Done done =
      stream.lane.submit([job = std::move(job), transport = transport_, running = stream.running] {
        run_job(job, *transport, *running);
      });
  if (blocking) wait(done);
  return done;
}

void Scheduler::send(const Tensor& tensor, int peer) {
  check_usable();
  const std::lock_guard lock(sending_);
  interruptibly([&] { transport_->send(tensor, peer); });
}

void Scheduler::wait(const Done& done) {
  check_usable();
  interruptibly([&] { await(done, hooks_); });
}

void Scheduler::synchronize_collectives() {
  check_usable();
  interruptibly([&] { collectives_.lane.drain(hooks_); });
}

void Scheduler::synchronize() {
  if (!is_open()) return;
  synchronize_collectives();
  interruptibly([&] {
    for (const Stream& stream : receives_) stream.lane.drain(hooks_);
  });
}

void Scheduler::flush() {
  if (!is_open()) return;
  synchronize();
  interruptibly([&] { transport_->flush(); });
}

void Scheduler::close() {
  if (failure().empty()) flush();
  if (is_open()) transport_.reset();
}

std::string Scheduler::failure() const {
  try {
    if (is_open()) transport_->throw_if_failed();
  } catch (const CommError& error) {
    return error.what();
  }
  return "";
}

void Scheduler::fail(const std::string& cause) {
  check_usable();
  transport_->record_fault(cause);
  throw CommError(cause);
}

void Scheduler::record_fault(const std::string& cause) {
  if (is_open()) transport_->record_fault(cause);
}

void Scheduler::check_usable() const {
  if (fork_generation() != fork_generation_) {
    throw CommError("this group belongs to the process from which this one was forked");
  }
  if (!transport_) throw CommError("this communicator is closed");
}

// The fault also ends the jobs that are still waiting.
template <class Wait>
void Scheduler::interruptibly(Wait wait) {
  try {
    wait();
  } catch (const Interrupted&) {
    transport_->record_fault(member().own_name() + " was interrupted in a collective");
    throw;
  }
}

}  // namespace paddle_comm
