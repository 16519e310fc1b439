#include "exchange.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>

#include "channels.h"
#include "errors.h"

namespace paddle_comm {
namespace {

using Clock = std::chrono::steady_clock;

// The slots must fit in a core's own cache, together with the current chunk of the tensor.
constexpr size_t kMaxSlotBytes = 128 << 10;
constexpr size_t kSlotBytesPerRank = 2 << 20;

constexpr auto kLongWaitThreshold = std::chrono::microseconds(20);
// This is several times the cost of a wake-up, so that ranks that are nearly in step never sleep.
constexpr auto kSpinTime = std::chrono::microseconds(300);

size_t slot_bytes_for(int size) {
  const size_t share = kSlotBytesPerRank / std::max(size - 1, 1) / kLineBytes * kLineBytes;
  return std::clamp(share, kLineBytes, kMaxSlotBytes);
}

}  // namespace

// The segment holds the `Peers`, a page for each rank's Mailbox, the slots, and the `Channels`. All
// of them start as zeros.
struct alignas(128) Exchange::Post {
  Signal round;
  Call call;
};

struct Exchange::Mailbox {
  // The two posts alternate. A rank posts round n + 2 only after every peer has finished round n.
  Post posts[2];
  std::atomic<int> cpu;  // where the rank last ran
};

size_t Exchange::segment_bytes(int size) {
  const size_t per_rank = kPageBytes + (size - 1) * slot_bytes_for(size);
  const size_t pages = (size * per_rank + kPageBytes - 1) / kPageBytes;
  return Peers::bytes(size) + pages * kPageBytes + Channels::bytes(size);
}

Exchange::Exchange(std::shared_ptr<Segment> segment, Membership membership, WaitHooks& hooks)
    : peers_(std::make_shared<Peers>(std::move(segment), std::move(membership))),
      rank_(peers_->member().rank),
      size_(peers_->member().size()),
      hooks_(hooks),
      slot_bytes_(slot_bytes_for(size_)),
      mailboxes_(peers_->segment().data() + Peers::bytes(size_)),
      slots_(mailboxes_ + size_ * kPageBytes) {}

Exchange::Mailbox& Exchange::mailbox(int peer) const {
  return *reinterpret_cast<Mailbox*>(mailboxes_ + peer * kPageBytes);
}

Exchange::Post& Exchange::post(int peer) const { return mailbox(peer).posts[round_ % 2]; }

bool Exchange::has_posted(int peer) const {
  return peer == rank() || post(peer).round.value.load(std::memory_order_acquire) == round_;
}

void Exchange::round(const Call* call) {
  peers_->throw_if_failed();
  ++round_;
  const int cpu = sched_getcpu();
  if (auto& last = mailbox(rank()).cpu; last.load(std::memory_order_relaxed) != cpu) {
    last.store(cpu, std::memory_order_relaxed);
  }

  Post& mine = post(rank());
  if (call) call->copy_to(mine.call);
  mine.round.post(round_);

  bool agreed = true;
  for (int peer = 0; peer < size(); ++peer) {
    if (peer == rank()) continue;
    if (!has_posted(peer) && !spin_for(peer, cpu)) sleep_for(peer);
    if (call && !call->matches(post(peer).call)) agreed = false;
  }
  if (!agreed) fail_on_mismatch();
}

bool Exchange::spin_for(int peer, int cpu) const {
  Clock::time_point start{};
  for (;;) {
    // Do not spin on the core of a rank that has yet to post, since that rank could not run.
    for (int other = peer; other < size(); ++other) {
      const bool here = mailbox(other).cpu.load(std::memory_order_relaxed) == cpu;
      if (here && !has_posted(other)) return false;
    }
    for (int spins = 0; spins < 64; ++spins) {
      if (has_posted(peer)) return true;
      cpu_relax();
    }
    const auto now = Clock::now();
    if (start == Clock::time_point{}) start = now;
    if (now - start > kLongWaitThreshold) hooks_.before_long_wait();
    if (now - start > kSpinTime) return false;
  }
}

void Exchange::sleep_for(int peer) {
  hooks_.before_long_wait();
  const Membership& member = peers_->member();
  Signal& theirs = post(peer).round;
  const auto start = Clock::now();
  for (;;) {
    if (const uint32_t seen = theirs.value.load(); seen != round_) theirs.sleep_while(seen);
    if (has_posted(peer)) return;

    if (hooks_.is_interrupted()) {
      peers_->record_fault(member.own_name() + " was interrupted in a collective");
      throw Interrupted{};
    }
    peers_->throw_if_failed();
    for (int other = 0; other < size(); ++other) {
      if (other == rank()) continue;
      const bool gone = peers_->is_gone(other);
      // Check the posts again, since a rank may exit once every rank has posted its last round.
      if (gone && !has_posted(other)) {
        peers_->fail(member.name(other) +
                     " died, or closed the communicator, before joining this collective");
      }
      if (gone && !has_posted(peer))
        peers_->fail(member.name(other) + " died while waiting for " + member.name(peer));
    }
    if (std::chrono::duration<double>(Clock::now() - start).count() > member.timeout_seconds) {
      std::string late = member.name(peer);
      for (int other = peer + 1; other < size(); ++other) {
        if (!has_posted(other)) late += " and " + member.name(other);
      }
      peers_->fail(late + " did not join this collective " + member.within_timeout());
    }
  }
}

// Compares each call with the first rank's, so that every rank reports the same message.
void Exchange::fail_on_mismatch() {
  const Membership& member = peers_->member();
  const Call& first = post(0).call;
  for (int peer = 1; peer < size(); ++peer) {
    if (const Call& other = post(peer).call; !other.matches(first)) {
      peers_->fail(call_mismatch(member.name(0), first, member.name(peer), other));
    }
  }
}

}  // namespace paddle_comm
