// What a process group needs of its ranks' connection, whether that is shared memory or a network.
#pragma once

#include <string>
#include <vector>

#include "call.h"
#include "membership.h"

namespace paddle_comm {

// Each tensor is a contiguous vector, and the caller has validated the arguments. Every transport
// reduces in rank order, so all of them return the same bits.
//
// One thread at a time may run a collective. Meanwhile, for each peer, one may send and one
// receive.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual const Membership& member() const = 0;
  // Returns whether a call sees an interrupt while it waits. If not, run it on another thread.
  virtual bool is_interruptible() const = 0;

  virtual void all_reduce(const Tensor& tensor, Op op) = 0;
  virtual void reduce(const Tensor& tensor, Op op, int root) = 0;
  virtual void broadcast(const Tensor& tensor, int root) = 0;
  // In these four, a rank's own tensor may be its block of the joined one.
  virtual void reduce_scatter(const Tensor& joined, const Tensor& own, Op op) = 0;
  virtual void all_gather(const Tensor& own, const Tensor& joined) = 0;
  virtual void gather(const Tensor& own, std::byte* joined, int root) = 0;
  virtual void scatter(std::byte* joined, const Tensor& own, int root) = 0;
  virtual void all_to_all(DType dtype, const std::vector<Span>& inputs,
                          const std::vector<Span>& outputs) = 0;
  virtual void barrier() = 0;

  // Returns without waiting for the receiver.
  virtual void send(const Tensor& tensor, int peer) = 0;
  virtual void receive(const Tensor& tensor, int peer) = 0;
  // Waits until the messages that were sent would survive this process's exit.
  virtual void flush() = 0;

  // After a fault on any rank, every call throws the first cause.
  virtual void throw_if_failed() const = 0;
  virtual void record_fault(const std::string& cause) = 0;

 protected:
  // Returns what an all-to-all's ranks must agree on.
  static Tensor any_length(DType dtype) { return {nullptr, dtype, 1, {-1}, {1}}; }
};

}  // namespace paddle_comm
