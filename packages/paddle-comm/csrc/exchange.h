// The protocol under every collective: each two ranks share two slots, and trade them every round.
//
// A rank reads what its peer left in a slot, and refills the same slot for the next round. Each
// cache line thus moves once a round, to a core that will write to it next. With a buffer owned by
// each rank, the line would also have to be taken back, which costs as much again.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "call.h"
#include "peers.h"

namespace paddle_comm {

class Exchange {
 public:
  static size_t segment_bytes(int size);

  Exchange(std::shared_ptr<Segment> segment, Membership membership, WaitHooks& hooks);

  int rank() const { return rank_; }
  int size() const { return size_; }
  const std::shared_ptr<Peers>& peers() const { return peers_; }

  // Returns the size of a slot, which is a multiple of a cache line.
  size_t slot_bytes() const { return slot_bytes_; }
  // Returns the slot that holds what `peer` sent in the last round. Write the next round's data for
  // `peer` to the same slot.
  std::byte* slot(int peer) const {
    const int from = round_ % 2 ? peer : rank(), to = round_ % 2 ? rank() : peer;
    return slots_ + (static_cast<size_t>(from) * (size() - 1) + to - (to > from)) * slot_bytes_;
  }

  // Trades slots with every peer. A collective's first round passes its call. After a failure on
  // any rank, it always throws the first cause.
  void round(const Call* call = nullptr);

 private:
  struct Post;
  struct Mailbox;

  Mailbox& mailbox(int peer) const;
  Post& post(int peer) const;
  bool has_posted(int peer) const;

  bool spin_for(int peer, int cpu) const;
  void sleep_for(int peer);
  void fail_on_mismatch();

  std::shared_ptr<Peers> peers_;
  int rank_, size_;
  WaitHooks& hooks_;
  size_t slot_bytes_;
  std::byte *mailboxes_, *slots_;
  uint32_t round_ = 0;
};

}  // namespace paddle_comm
