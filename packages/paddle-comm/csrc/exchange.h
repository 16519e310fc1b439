// The protocol under every collective: rounds, in which each rank posts a buffer to all the others.
//
// A rank has two buffers and uses them in turn. It fills one for round n + 2 only after every peer
// has posted round n + 1, and so has finished reading round n. One wait a round is thus enough.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "segment.h"
#include "tensor.h"

namespace paddle_comm {

enum class Collective : uint8_t { kAllReduce, kAllReduceElsewhere, kAllToAll, kBarrier };

// What a rank is calling. The ranks must agree on it.
struct Call {
  Call(Collective collective, const Tensor* tensor = nullptr);
  bool matches(const Call& other) const;
  std::string describe() const;

  Collective collective;
  DType dtype{};
  uint8_t ndim = 0;
  int64_t shape[kMaxDims];
};

struct Membership {
  int rank;                   // within the group
  std::vector<int> ranks;     // each member's global rank, for messages
  double timeout_seconds;
  std::function<bool()> is_interrupted;  // asked while asleep
};

class Exchange {
 public:
  static constexpr size_t kBufferBytes = 1 << 20;
  static size_t segment_bytes(int size);

  Exchange(std::unique_ptr<Segment> segment, Membership membership);

  int rank() const { return member_.rank; }
  int size() const { return static_cast<int>(member_.ranks.size()); }
  const Segment& segment() const { return *segment_; }

  // The buffer that the next round posts.
  std::byte* outbox() const { return buffer(rank(), round_ + 1); }
  // What `peer` posted in the last round.
  const std::byte* inbox(int peer) const { return buffer(peer, round_); }

  // Posts the outbox and waits for every peer. A collective's first round passes its call.
  // After any failure, on any rank, this throws the first cause for ever.
  void round(const Call* call = nullptr);

 private:
  struct Post;
  struct Mailbox;
  struct Fault;

  Fault& fault() const;
  Mailbox& mailbox(int peer) const;
  Post& post(int peer) const;
  std::byte* buffer(int peer, uint32_t round) const;
  bool has_posted(int peer) const;
  std::string name(int peer) const;

  bool spin_for(int peer, int cpu) const;
  void sleep_for(int peer);
  void check_calls();
  void throw_if_failed() const;
  void record_fault(const std::string& cause);
  [[noreturn]] void fail(const std::string& cause);

  std::unique_ptr<Segment> segment_;
  Membership member_;
  uint32_t round_ = 0;
  std::string failure_;
};

}  // namespace paddle_comm
