// The protocol under every collective: each two ranks share two slots, and trade them every round.
//
// A rank reads what its peer left in a slot, and refills the same slot for the next round. Each
// cache line thus moves once a round, to a core that will write to it next. With a buffer owned by
// each rank, the line would also have to be taken back, which costs as much again.
//
// There are several tracks, each with its own slots and rounds. A large tensor's chunks take them
// in turn, so a rank works on one track while its peers catch up on the others.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "call.h"
#include "peers.h"

namespace paddle_comm {

// A rank's view of one track. It may use this memory between `Exchange::await` and `post`.
class Track {
 public:
  // Returns the slot that holds what `peer` sent in the last round. Write the next round's data for
  // `peer` to the same slot.
  std::byte* slot(int peer) const {
    const int from = round_ % 2 ? peer : rank_, to = round_ % 2 ? rank_ : peer;
    return at(static_cast<size_t>(from) * (size_ - 1) + to - (to > from));
  }
  // Data for all the peers is written once, to `outgoing`. Read each `incoming` first, since two
  // ranks use their slot for both.
  std::byte* outgoing() const { return size_ == 2 ? slot(1 - rank_) : board(rank_, round_ + 1); }
  std::byte* incoming(int peer) const { return size_ == 2 ? slot(peer) : board(peer, round_); }

 private:
  friend class Exchange;

  static size_t slots_per_rank(int size) { return size - 1 + (size == 2 ? 0 : 2); }
  std::byte* at(size_t index) const { return memory_ + index * slot_bytes_; }
  // A rank's two boards alternate, as its posts do.
  std::byte* board(int rank, uint32_t round) const {
    return at(static_cast<size_t>(size_) * (size_ - 1) + 2 * rank + round % 2);
  }

  std::byte* memory_;
  size_t slot_bytes_;
  int index_, rank_, size_;
  uint32_t round_ = 0;
};

class Exchange {
 public:
  static constexpr int kTracks = 8;

  static size_t segment_bytes(int size);

  Exchange(std::shared_ptr<Segment> segment, Membership membership, WaitHooks& hooks);

  int rank() const { return rank_; }
  int size() const { return size_; }
  const std::shared_ptr<Peers>& peers() const { return peers_; }

  // Returns the size of a slot, which is a multiple of a cache line.
  size_t slot_bytes() const { return tracks_[0].slot_bytes_; }
  Track& track(size_t index) { return tracks_[index]; }

  // Trades a track's slots with every peer, in two halves. After a failure on any rank, `post`
  // always throws the first cause.
  void post(Track& track);
  void await(const Track& track);
  // A whole round on the first track.
  void round();
  // A collective's first round, in which the ranks also compare their calls. Returns how many of
  // them offer a tensor in shared memory.
  int open(const Call& call, bool offers = false);

 private:
  struct Post;
  struct Mailbox;

  Post& post_of(int peer, const Track& track) const;
  bool has_posted(int peer, const Track& track) const;

  bool spin_for(int peer, const Track& track) const;
  void sleep_for(int peer, const Track& track);
  void fail_on_mismatch();

  std::shared_ptr<Peers> peers_;
  int rank_, size_;
  WaitHooks& hooks_;
  Mailbox* mailboxes_;
  Track tracks_[kTracks];
};

}  // namespace paddle_comm
