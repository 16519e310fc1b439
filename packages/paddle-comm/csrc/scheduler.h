// Orders one group's calls as NCCL's streams do, so that a program which works there works here.
//
// The collectives run in the order of their calls, and so do the messages between two ranks.
// Nothing else is ordered: a call that waits holds up no other group, and no other peer's message.
#pragma once

#include <functional>
#include <mutex>

#include "errors.h"
#include "lane.h"
#include "transport.h"

namespace paddle_comm {

class Scheduler {
 public:
  // It owns its tensors, since it may run later.
  using Job = std::function<void(Transport&)>;

  Scheduler(std::shared_ptr<Transport> transport, WaitHooks& hooks);

  const Membership& member() const { return member_; }

  // A job that is not `blocking` runs in the background.
  Done collective(Job job, bool blocking) { return run(collectives_, std::move(job), blocking); }
  Done receive(int peer, Job job, bool blocking) {
    return run(receives_[peer], std::move(job), blocking);
  }
  void send(const Tensor& tensor, int peer);

  void wait(const Done& done);
  // These wait for the collectives that have been started, and the second for the receives too.
  void synchronize_collectives();
  void synchronize();
  // Waits until this process may exit without losing a message.
  void flush();
  // Flushes, unless the group has failed, and releases the transport. No other call may be running.
  void close();

  // Returns the cause of the group's fault, or nothing.
  std::string failure() const;
  // Fails the group on every rank. A peer would otherwise pair its call with this rank's next one.
  [[noreturn]] void fail(const std::string& cause);
  void record_fault(const std::string& cause);

 private:
  struct Stream {
    Lane lane;
    std::shared_ptr<std::mutex> running = std::make_shared<std::mutex>();
  };

  Done run(Stream& stream, Job job, bool blocking);
  // In a forked child, the transport and the threads are the parent's.
  bool is_open() const { return transport_ && fork_generation() == fork_generation_; }
  void check_usable() const;
  template <class Wait>
  void interruptibly(Wait wait);

  std::shared_ptr<Transport> transport_;
  const Membership member_;
  WaitHooks& hooks_;
  const unsigned fork_generation_ = fork_generation();
  Stream collectives_;
  std::vector<Stream> receives_;
  std::mutex sending_;
};

}  // namespace paddle_comm
