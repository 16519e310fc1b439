// The engine that moves bytes between hosts. The core has no network code of its own.
#pragma once

#include <chrono>
#include <memory>

#include "tensor.h"

namespace paddle_comm {

// Messages with one tag arrive in order. A message may be shorter than the receiver's buffer. A
// lost connection makes any of these methods throw `std::exception`.
class Link {
 public:
  static constexpr int kAnyPeer = -1;

  class Transfer {
   public:
    virtual ~Transfer() = default;
    // Returns false if it was aborted. Reaching the limit breaks the link.
    virtual bool wait(std::chrono::milliseconds limit) = 0;
    // Ends another thread's `wait`, or the next one.
    virtual void abort() = 0;
  };

  virtual ~Link() = default;
  // These start a transfer, and return at once.
  virtual std::unique_ptr<Transfer> send(Span data, int peer, int tag) = 0;
  virtual std::unique_ptr<Transfer> receive(Span buffer, int peer, int tag) = 0;
};

}  // namespace paddle_comm
