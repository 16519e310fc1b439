#include "channels.h"

#include <algorithm>
#include <chrono>
#include <cstring>

#include "call.h"
#include "errors.h"
#include "waiting.h"

namespace paddle_comm {
namespace {

constexpr size_t kMaxRingBytes = 256 << 10;
constexpr size_t kRingBytesPerRank = 1 << 20;
// Each side copies at most this part of the ring before it tells the other, so that they overlap.
constexpr size_t kPiecesPerRing = 4;
// A peer that is copying makes progress within this time.
constexpr auto kBusyPeerTime = std::chrono::microseconds(50);

// Each counts bytes, and wraps.
struct Counters {
  alignas(128) Signal written;
  alignas(128) Signal read;
};

// It is a power of two, so that a counter's place in the ring survives its wrapping.
size_t capacity_for(int size) {
  size_t capacity = kMaxRingBytes;
  const size_t share = kRingBytesPerRank / std::max(size - 1, 1);
  while (capacity > alignof(Counters) && sizeof(Counters) + capacity > share) capacity /= 2;
  return capacity;
}

bool changes_soon(const Signal& signal, uint32_t seen) {
  const auto start = Clock::now();
  while (!Spin::poll([&] { return signal.value.load(std::memory_order_acquire) != seen; })) {
    if (Clock::now() - start > kBusyPeerTime) return false;
  }
  return true;
}

}  // namespace

// One end of a ring. A copy keeps the shared memory alive.
class Channels::Ring {
 public:
  enum End { kSender, kReceiver };

  Ring(std::shared_ptr<Peers> peers, int peer, End end)
      : peers_(std::move(peers)), peer_(peer), end_(end) {
    const int size = peers_->member().size(), rank = peers_->member().rank;
    const size_t from = end == kSender ? rank : peer, to = end == kSender ? peer : rank;
    const Segment& segment = peers_->segment();
    capacity_ = capacity_for(size);
    std::byte* start = segment.data() + segment.bytes() - bytes(size);
    start += (from * (size - 1) + to - (to > from)) * (sizeof(Counters) + capacity_);
    auto* counters = reinterpret_cast<Counters*>(start);
    mine_ = end == kSender ? &counters->written : &counters->read;
    theirs_ = end == kSender ? &counters->read : &counters->written;
    data_ = start + sizeof(Counters);
  }

  // Sends or receives for as long as the peer keeps up. Returns how many bytes that was.
  size_t move_some(std::byte* data, size_t bytes) {
    peers_->note_own_core();
    size_t moved = 0;
    while (moved < bytes) {
      const uint32_t mine = mine_->value.load(std::memory_order_relaxed);
      seen_ = theirs_->value.load(std::memory_order_acquire);
      const size_t available = end_ == kSender ? capacity_ - (mine - seen_) : seen_ - mine;
      if (available == 0 && !changes_soon(*theirs_, seen_)) break;
      const size_t at = mine % capacity_;
      const size_t count =
          std::min({bytes - moved, available, capacity_ - at, capacity_ / kPiecesPerRing});
      if (end_ == kSender) std::memcpy(data_ + at, data + moved, count);
      if (end_ == kReceiver) std::memcpy(data + moved, data_ + at, count);
      mine_->post(mine + count);
      moved += count;
    }
    return moved;
  }

  void move_all(std::byte* data, size_t bytes, WaitHooks& hooks) {
    for (size_t moved = 0; (moved += move_some(data + moved, bytes - moved)) < bytes;) wait(hooks);
  }

 private:
  void wait(WaitHooks& hooks) {
    const Membership& member = peers_->member();
    const auto has_moved = [&] { return theirs_->value.load() != seen_; };
    for (Spin spin(hooks); spin.may_continue(peers_->shares_core(peer_));) {
      if (Spin::poll(has_moved)) return;
    }
    hooks.before_long_wait();
    StallTimer stall;
    for (theirs_->sleep_while(seen_); !has_moved(); theirs_->sleep_while(seen_)) {
      if (hooks.is_interrupted()) {
        peers_->record_fault(member.own_name() + " was interrupted in a send or a recv");
        throw Interrupted{};
      }
      peers_->throw_if_failed();
      const std::string duty = (end_ == kSender ? "receive from " : "send to ") + member.own_name();
      if (peers_->is_gone(peer_) && !has_moved()) {
        peers_->fail(member.name(peer_) + " died, or closed the communicator, and did not " + duty);
      }
      if (stall.exceeds(member.timeout_seconds) && !has_moved()) {
        peers_->fail(member.name(peer_) + " did not " + duty + " " + member.within_timeout());
      }
    }
  }

  std::shared_ptr<Peers> peers_;
  int peer_;
  End end_;
  size_t capacity_;
  Signal *mine_, *theirs_;
  std::byte* data_;
  uint32_t seen_ = 0;  // the peer's counter, when this end last looked
};

size_t Channels::bytes(int size) {
  return static_cast<size_t>(size) * (size - 1) * (sizeof(Counters) + capacity_for(size));
}

Channels::Channels(std::shared_ptr<Peers> peers)
    : peers_(std::move(peers)), outboxes_(peers_->member().size()) {}

// A message is its `Call`, and then its values.
void Channels::send(const Tensor& tensor, int peer, WaitHooks& hooks) {
  peers_->throw_if_failed();
  Call call(Collective::kSend, &tensor);
  const Contiguous flat(tensor);
  const Span parts[] = {{reinterpret_cast<std::byte*>(&call), sizeof call},
                        {flat.data(), tensor.bytes()}};

  Ring ring(peers_, peer, Ring::kSender);
  Outbox& outbox = outboxes_[peer];
  const bool is_next = outbox.is_empty();
  Outbox::Bytes rest;
  for (const auto& [data, bytes] : parts) {
    const size_t sent = is_next && rest.empty() ? ring.move_some(data, bytes) : 0;
    rest.insert(rest.end(), data + sent, data + bytes);
  }
  if (rest.empty()) return;
  outbox.post(std::move(rest), hooks, [ring](Outbox::Bytes& message) mutable {
    WaitHooks none;
    ring.move_all(message.data(), message.size(), none);
  });
}

void Channels::receive(const Tensor& tensor, int peer, WaitHooks& hooks) {
  peers_->throw_if_failed();
  const Contiguous flat(tensor, Contiguous::kOverwrite);
  const Call expected(Collective::kSend, &tensor);
  Call sent = expected;
  Ring ring(peers_, peer, Ring::kReceiver);
  ring.move_all(reinterpret_cast<std::byte*>(&sent), sizeof sent, hooks);
  if (!sent.matches(expected)) {
    const Membership& member = peers_->member();
    peers_->fail(
        message_mismatch(member.name(peer), sent.tensor(), member.own_name(), expected.tensor()));
  }
  ring.move_all(flat.data(), tensor.bytes(), hooks);
  flat.write_back();
}

void Channels::flush(WaitHooks& hooks) const {
  for (const Outbox& outbox : outboxes_) outbox.flush(hooks);
}

}  // namespace paddle_comm
