// Point-to-point messages within a host. Each ordered pair of ranks has a ring of bytes.
//
// They are apart from the rounds of the collectives, so two ranks can talk while others compute.
#pragma once

#include <memory>
#include <vector>

#include "outbox.h"
#include "peers.h"
#include "tensor.h"

namespace paddle_comm {

// For each peer, one thread may send and another may receive at a time.
class Channels {
 public:
  // Returns the bytes that it uses at the end of the segment.
  static size_t bytes(int size);

  explicit Channels(std::shared_ptr<Peers> peers);

  // Returns without waiting for the receiver. What does not fit in the ring is copied.
  void send(const Tensor& tensor, int peer, WaitHooks& hooks);
  // Fills `tensor` from the peer's next message, which must have the same dtype and shape.
  void receive(const Tensor& tensor, int peer, WaitHooks& hooks);
  // Waits until every message is in its ring, where it outlasts this process.
  void flush(WaitHooks& hooks) const;

 private:
  class Ring;

  std::shared_ptr<Peers> peers_;
  std::vector<Outbox> outboxes_;
};

}  // namespace paddle_comm
