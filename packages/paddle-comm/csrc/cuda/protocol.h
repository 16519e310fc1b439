// How one block trades data with the same block of the other ranks.
//
// In a round, each rank writes into its slot in its peers' regions, raises its flag there, and
// waits for their flags in its own region. So it reads and polls only its own GPU's memory, and no
// peer ever sees a caller's tensor.
//
// Rounds alternate between two sets of slots and flags, and need no closing barrier. A rank writes
// round n + 2 only after it has seen every flag of round n + 1, and a peer raises that flag only
// after it has read all of round n.
#pragma once

#include <cstdio>

#include "layout.h"

namespace paddle_comm::gpu {

enum Cause : uint8_t { kTimeout = 1, kMismatch, kOverlapping };

HOST_DEVICE const char* describe(Cause cause) {
  if (cause == kTimeout) return "did not join a GPU collective within the timeout";
  if (cause == kMismatch) return "differs in a GPU collective's kind, dtype, shape or order";
  return "ran two GPU collectives of one communicator at once, on different streams";
}

// A fault is one word, so that a plain store publishes all of it. Zero means no fault.
struct Fault {
  uint64_t word;

  HOST_DEVICE static Fault of(Cause cause, uint32_t reporter, uint32_t culprit) {
    return {cause | reporter << 8 | culprit << 16};
  }
  HOST_DEVICE Cause cause() const { return static_cast<Cause>(word & 0xff); }
  HOST_DEVICE uint32_t reporter() const { return word >> 8 & 0xff; }
  HOST_DEVICE uint32_t culprit() const { return word >> 16 & 0xff; }
};

// One rank's view of the group.
struct Team {
  Geometry geometry;
  uint32_t rank;
  Region* regions[kMaxRanks];
  int global_ranks[kMaxRanks];  // for messages
  uint64_t* host_fault;         // in pinned memory, which the host can read even after a trap
  int64_t timeout_ns;
  bool traps;
};

// One block's channel to its peers. All threads of the block make the same calls, and get the same
// results. After a false result they must return, and the lane stays busy permanently.
class Lane {
 public:
  // Ranks whose signatures differ are not in the same call.
  DEVICE_INLINE Lane(const Team& team, uint32_t signature) : team_(team), signature_(signature) {}

  DEVICE_INLINE bool enter() {
    const bool taken = threadIdx.x == 0 && swap_acquire(&state().busy, 1) != 0;
    if (taken) broadcast_fault(kOverlapping, team_.rank);
    if (!all_succeeded(taken)) return false;
    rounds_ = state().rounds;
    return true;
  }

  // Returns the slot to write for `peer` before the next exchange.
  DEVICE_INLINE Pack* outbox(uint32_t peer) const {
    return team_.geometry.slot(team_.regions[peer], blockIdx.x, rounds_ + 1, team_.rank);
  }
  // Returns the slot that `source` wrote before the last exchange.
  DEVICE_INLINE const Pack* inbox(uint32_t source) const {
    return team_.geometry.slot(own(), blockIdx.x, rounds_, source);
  }

  DEVICE_INLINE bool exchange() {
    // The barrier puts every thread's writes and reads before the releases that follow it.
    __syncthreads();
    ++rounds_;
    const uint32_t ranks = team_.geometry.ranks;
    for (uint32_t peer = threadIdx.x; peer < ranks; peer += blockDim.x) {
      if (peer != team_.rank) store_release(flag(peer, team_.rank), expected_flag());
    }
    bool failed = false;
    for (uint32_t peer = threadIdx.x; peer < ranks && !failed; peer += blockDim.x) {
      failed = peer != team_.rank && !wait_for_peer(peer);
    }
    return all_succeeded(failed);  // Its barrier extends the acquires to every thread.
  }

  DEVICE_INLINE void leave() const {
    __syncthreads();
    if (threadIdx.x != 0) return;
    state().rounds = rounds_;
    store_release(&state().busy, 0);
  }

 private:
  DEVICE_INLINE Region* own() const { return team_.regions[team_.rank]; }
  DEVICE_INLINE LaneState& state() const { return own()->lanes[blockIdx.x]; }
  DEVICE_INLINE uint64_t* flag(uint32_t reader, uint32_t writer) const {
    return &team_.regions[reader]->lanes[blockIdx.x].flags[rounds_ % 2][writer];
  }
  DEVICE_INLINE uint64_t expected_flag() const { return uint64_t{signature_} << 32 | rounds_; }

  // The flag holds this round or the one two before it, so the count may wrap.
  DEVICE_INLINE bool wait_for_peer(uint32_t peer) const {
    const int64_t start = nanoseconds();
    for (bool expired = false;; between_polls()) {
      const uint64_t seen = load_acquire(flag(team_.rank, peer));
      if (seen == expected_flag()) return true;
      const bool differs = static_cast<uint32_t>(seen) == rounds_;
      if (differs || expired) {
        broadcast_fault(differs ? kMismatch : kTimeout, peer);
        return false;
      }
      if (load_acquire(&own()->fault) != 0) return false;
      // Poll once more after expiry, in case this block itself was descheduled.
      expired = nanoseconds() - start > team_.timeout_ns;
    }
  }

  // Reports a fault to every rank, unless an earlier fault is known.
  DEVICE_INLINE void broadcast_fault(Cause cause, uint32_t culprit) const {
    if (load_acquire(&own()->fault) != 0) return;
    for (uint32_t rank = 0; rank < team_.geometry.ranks; ++rank) {
      store_release(&team_.regions[rank]->fault, Fault::of(cause, team_.rank, culprit).word);
    }
  }

  // Returns whether no thread failed. The host may never check for a fault, as in a loop of
  // replays, so only a trap can keep the host from reading a tensor that was not reduced.
  DEVICE_INLINE bool all_succeeded(bool failed) const {
    if (!__syncthreads_or(failed)) return true;
    if (threadIdx.x != 0) return false;
    const Fault fault{load_acquire(&own()->fault)};
    store_release(team_.host_fault, fault.word);
    if (team_.traps) {
      printf("paddle-comm: rank %d found that rank %d %s\n", team_.global_ranks[fault.reporter()],
             team_.global_ranks[fault.culprit()], describe(fault.cause()));
      __threadfence_system();
      __trap();
    }
    return false;
  }

  const Team& team_;
  const uint32_t signature_;
  uint32_t rounds_ = 0;
};

}  // namespace paddle_comm::gpu
