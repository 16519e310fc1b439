// Holds copies of the messages that a receiver has yet to take, so that a send need not wait for
// it.
#pragma once

#include <atomic>
#include <cstddef>
#include <vector>

#include "lane.h"

namespace paddle_comm {

// The backlog for one receiver.
class Outbox {
 public:
  using Bytes = std::vector<std::byte>;

  bool is_empty() const { return lane_.is_idle(); }
  void flush(WaitHooks& hooks) const { lane_.drain(hooks); }

  // Has a thread call `deliver(message)`, after it has delivered the earlier messages.
  template <class Deliver>
  void post(Bytes message, WaitHooks& hooks, Deliver deliver) {
    if (is_empty()) bytes_ = 0;
    if (bytes_ > kMaxBytes) {
      flush(hooks);
      bytes_ = 0;
    }
    bytes_ += message.size();
    lane_.submit([message = std::move(message), deliver]() mutable { deliver(message); });
  }

 private:
  // A sender that is further ahead than this waits, so that its memory stays bounded.
  static constexpr size_t kMaxBytes = size_t{1} << 30;

  Lane lane_;
  size_t bytes_ = 0;  // posted since the backlog was last empty
};

}  // namespace paddle_comm
