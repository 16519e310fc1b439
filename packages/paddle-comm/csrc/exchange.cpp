#include "exchange.h"

#include <algorithm>

#include "channels.h"
#include "errors.h"
#include "waiting.h"

namespace paddle_comm {
namespace {

// Smaller chunks pay more often for the first lines of each, which no prefetch covers.
constexpr size_t kMaxSlotBytes = 128 << 10;
constexpr size_t kSlotBytesPerRank = 4 << 20;

size_t slot_bytes_for(int size, size_t slots_per_rank) {
  if (size == 1) return kPageBytes;
  const size_t share = kSlotBytesPerRank / Exchange::kTracks / slots_per_rank;
  return std::clamp(share / kLineBytes * kLineBytes, kLineBytes, kMaxSlotBytes);
}

}  // namespace

// The segment holds the `Peers`, each rank's Mailbox, each track's slots, and the `Channels`. All
// of them start as zeros.
struct alignas(128) Exchange::Post {
  Signal round;
  bool offers;
  Call call;
};

struct alignas(kPageBytes) Exchange::Mailbox {
  // A track's two posts alternate. A rank posts round n + 2 only after every peer has finished
  // round n.
  Post posts[kTracks][2];
};

size_t Exchange::segment_bytes(int size) {
  const size_t slots = Track::slots_per_rank(size);
  const size_t per_rank = sizeof(Mailbox) + kTracks * slots * slot_bytes_for(size, slots);
  const size_t pages = (size * per_rank + kPageBytes - 1) / kPageBytes;
  return Peers::bytes(size) + pages * kPageBytes + Channels::bytes(size);
}

Exchange::Exchange(std::shared_ptr<Segment> segment, Membership membership, WaitHooks& hooks)
    : peers_(std::make_shared<Peers>(std::move(segment), std::move(membership))),
      rank_(peers_->member().rank),
      size_(peers_->member().size()),
      hooks_(hooks),
      mailboxes_(reinterpret_cast<Mailbox*>(peers_->segment().data() + Peers::bytes(size_))) {
  const size_t slots = Track::slots_per_rank(size_), slot_bytes = slot_bytes_for(size_, slots);
  auto* memory = reinterpret_cast<std::byte*>(mailboxes_ + size_);
  for (int index = 0; index < kTracks; ++index) {
    Track& track = tracks_[index];
    track.memory_ = memory + index * slots * size_ * slot_bytes;
    track.slot_bytes_ = slot_bytes;
    track.index_ = index;
    track.rank_ = rank_;
    track.size_ = size_;
  }
}

Exchange::Post& Exchange::post_of(int peer, const Track& track) const {
  return mailboxes_[peer].posts[track.index_][track.round_ % 2];
}

bool Exchange::has_posted(int peer, const Track& track) const {
  return peer == rank() ||
         post_of(peer, track).round.value.load(std::memory_order_acquire) == track.round_;
}

void Exchange::post(Track& track) {
  peers_->throw_if_failed();
  peers_->note_own_core();
  ++track.round_;
  post_of(rank(), track).round.post(track.round_);
}

void Exchange::await(const Track& track) {
  for (int peer = 0; peer < size(); ++peer) {
    if (!has_posted(peer, track) && !spin_for(peer, track)) sleep_for(peer, track);
  }
}

void Exchange::round() {
  post(tracks_[0]);
  await(tracks_[0]);
}

int Exchange::open(const Call& call, bool offers) {
  peers_->throw_if_failed();  // a late peer may still be reading the post that comes next
  Post& next = mailboxes_[rank()].posts[0][(tracks_[0].round_ + 1) % 2];
  next.offers = offers;
  call.copy_to(next.call);
  round();

  int offering = offers;
  for (int peer = 0; peer < size(); ++peer) {
    if (peer == rank()) continue;
    const Post& theirs = post_of(peer, tracks_[0]);
    if (!call.matches(theirs.call)) fail_on_mismatch();
    offering += theirs.offers;
  }
  return offering;
}

bool Exchange::spin_for(int peer, const Track& track) const {
  for (Spin spin(hooks_);;) {
    bool shares_core = false;
    for (int other = peer; other < size(); ++other) {
      shares_core |= peers_->shares_core(other) && !has_posted(other, track);
    }
    const auto is_ready = [&] { return has_posted(peer, track); };
    if (shares_core ? is_ready() : Spin::poll(is_ready)) return true;
    if (!spin.may_continue(shares_core)) return false;
  }
}

void Exchange::sleep_for(int peer, const Track& track) {
  hooks_.before_long_wait();
  const Membership& member = peers_->member();
  Signal& theirs = post_of(peer, track).round;
  for (StallTimer stall;;) {
    if (const uint32_t seen = theirs.value.load(); seen != track.round_) theirs.sleep_while(seen);
    if (has_posted(peer, track)) return;

    if (hooks_.is_interrupted()) {
      peers_->record_fault(member.own_name() + " was interrupted in a collective");
      throw Interrupted{};
    }
    peers_->throw_if_failed();
    for (int other = 0; other < size(); ++other) {
      if (other == rank()) continue;
      const bool gone = peers_->is_gone(other);
      // Check the posts again, since a rank may exit once every rank has posted its last round.
      if (gone && !has_posted(other, track)) {
        peers_->fail(member.name(other) +
                     " died, or closed the communicator, before joining this collective");
      }
      if (gone && !has_posted(peer, track)) {
        peers_->fail(member.name(other) + " died while waiting for " + member.name(peer));
      }
    }
    if (stall.exceeds(member.timeout_seconds) && !has_posted(peer, track)) {
      std::string late = member.name(peer);
      for (int other = peer + 1; other < size(); ++other) {
        if (!has_posted(other, track)) late += " and " + member.name(other);
      }
      peers_->fail(late + " did not join this collective " + member.within_timeout());
    }
  }
}

// Compares each call with the first rank's, so that every rank reports the same message.
void Exchange::fail_on_mismatch() {
  const Membership& member = peers_->member();
  const Call& first = post_of(0, tracks_[0]).call;
  for (int peer = 1; peer < size(); ++peer) {
    if (const Call& other = post_of(peer, tracks_[0]).call; !other.matches(first)) {
      peers_->fail(call_mismatch(member.name(0), first, member.name(peer), other));
    }
  }
}

}  // namespace paddle_comm
