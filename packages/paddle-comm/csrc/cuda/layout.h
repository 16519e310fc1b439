// The layout of a rank's region of GPU memory, and the division of a tensor among blocks.
#pragma once

#include "intrinsics.h"

namespace paddle_comm::gpu {

constexpr uint32_t kMaxRanks = 8, kMaxLanes = 32, kMaxThreads = 512;
constexpr uint32_t kPackBytes = 16;
constexpr uint32_t kMaxBytes = 1 << 30;  // so that no index overflows

struct alignas(kPackBytes) Pack {
  uint32_t words[4];
};

// Block b of every launch owns lane b, and talks only to block b of the other ranks.
struct LaneState {
  alignas(128) uint64_t flags[2][kMaxRanks];  // by the round's parity, and the peer that writes it
  alignas(128) uint64_t busy;
  uint32_t rounds;  // here and not on the host, so that the replay of a graph advances it
};

// The header of a rank's region. It starts as zeros, and the slots follow it.
struct Region {
  uint64_t fault;
  LaneState lanes[kMaxLanes];
};

HOST_DEVICE uint32_t min_of(uint32_t a, uint32_t b) { return a < b ? a : b; }
HOST_DEVICE uint32_t ceil_div(uint32_t a, uint32_t b) { return (a + b - 1) / b; }

// The launch configuration, which is equal on all ranks. A lane has a slot for each parity and each
// source.
struct Geometry {
  uint32_t ranks, lanes, threads, slot_packs;

  HOST_DEVICE size_t region_bytes() const {
    return sizeof(Region) + size_t{lanes} * 2 * ranks * slot_packs * kPackBytes;
  }
  HOST_DEVICE Pack* slot(Region* region, uint32_t lane, uint32_t round, uint32_t source) const {
    const uint32_t index = (lane * 2 + round % 2) * ranks + source;
    return reinterpret_cast<Pack*>(region + 1) + index * slot_packs;
  }
};

struct Range {
  uint32_t first, count;
};

// Returns part `index` of `total` items that are split into runs of `each`. The last parts may be
// short or empty.
HOST_DEVICE Range part_of(uint32_t total, uint32_t each, uint32_t index) {
  const uint32_t first = min_of(total, index * each);
  return {first, min_of(each, total - first)};
}

enum Kind : int { kAllReduce, kAllReduceRmsNorm, kTranspose };

// One call. `tensor` is a matrix. For a transpose it is one such matrix for each rank.
struct Work {
  Kind kind;
  uint32_t shots;
  char* tensor;
  char* other;  // the norm's residual, or the transpose's result
  const char* weight;
  uint32_t rows, row_bytes;
  float epsilon;

  HOST_DEVICE uint32_t bytes() const { return rows * row_bytes; }
  HOST_DEVICE uint32_t row_packs() const { return ceil_div(row_bytes, kPackBytes); }

  // Returns the number of units that are divided among blocks: rows for a norm, and otherwise
  // packs. A transpose starts a new pack with each row.
  HOST_DEVICE uint32_t units() const {
    if (kind == kAllReduceRmsNorm) return rows;
    return kind == kTranspose ? rows * row_packs() : ceil_div(bytes(), kPackBytes);
  }
  // The number of blocks depends on no address, so the ranks agree on it.
  HOST_DEVICE uint32_t blocks(const Geometry& geometry) const {
    const uint32_t wanted = kind == kAllReduceRmsNorm ? rows : ceil_div(units(), geometry.threads);
    return ceil_div(units(), ceil_div(units(), min_of(wanted, geometry.lanes)));
  }
  HOST_DEVICE Range units_of(uint32_t block, uint32_t blocks) const {
    return part_of(units(), ceil_div(units(), blocks), block);
  }
  // Returns the bytes that a block of a reduction sums.
  HOST_DEVICE Range bytes_of(uint32_t block, uint32_t blocks) const {
    const uint32_t unit_bytes = kind == kAllReduceRmsNorm ? row_bytes : kPackBytes;
    return part_of(bytes(), ceil_div(units(), blocks) * unit_bytes, block);
  }
};

}  // namespace paddle_comm::gpu
