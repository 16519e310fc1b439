// The collectives. Each block exchanges its shard of the tensor through its lane, in as many rounds
// as the slot size requires.
#pragma once

#include "packs.h"
#include "protocol.h"

namespace paddle_comm::gpu {

struct Launch {
  Team team;
  Work work;
  uint32_t signature;
};

// Returns the sum of pack `index` of every rank's slot, added as floats in rank order and rounded
// once.
template <class Format>
DEVICE_INLINE Pack sum_of(const Lane& lane, uint32_t ranks, uint32_t index) {
  Pack packs[kMaxRanks] = {};
#pragma unroll
  for (uint32_t rank = 0; rank < kMaxRanks; ++rank) {  // a separate loop, so loads overlap
    if (rank < ranks) packs[rank] = lane.inbox(rank)[index];
  }
  FloatPack<Format> sum(packs[0]);
#pragma unroll
  for (uint32_t rank = 1; rank < kMaxRanks; ++rank) {
    if (rank < ranks) sum.add(FloatPack<Format>(packs[rank]));
  }
  return sum.rounded();
}

// Each rank starts with itself, so that they do not all write to one GPU at once.
DEVICE_INLINE uint32_t staggered_peer(const Team& team, uint32_t step) {
  const uint32_t peer = team.rank + step;
  return peer < team.geometry.ranks ? peer : peer - team.geometry.ranks;
}

DEVICE_INLINE void send_to_all(const Team& team, const Lane& lane, uint32_t index,
                               const Pack pack) {
  for (uint32_t step = 0; step < team.geometry.ranks; ++step) {
    lane.outbox(staggered_peer(team, step))[index] = pack;
  }
}

// Every rank gets every rank's values, and sums them all.
template <class Format>
DEVICE_INLINE bool one_shot(const Team& team, Lane& lane, Span span, Range packs) {
  for (uint32_t i = threadIdx.x; i < packs.count; i += blockDim.x) {
    send_to_all(team, lane, i, span.load(packs.first + i));
  }
  if (!lane.exchange()) return false;
  for (uint32_t i = threadIdx.x; i < packs.count; i += blockDim.x) {
    span.store(packs.first + i, sum_of<Format>(lane, team.geometry.ranks, i));
  }
  return true;
}

// Each rank sums one piece, and then sends it to all ranks. The result is bitwise equal to
// one_shot's.
template <class Format>
DEVICE_INLINE bool two_shot(const Team& team, Lane& lane, Span span, Range packs) {
  const uint32_t ranks = team.geometry.ranks, piece = ceil_div(packs.count, ranks);
  const Range mine = part_of(packs.count, piece, team.rank);
  for (uint32_t step = threadIdx.x; step < packs.count; step += blockDim.x) {
    const uint32_t i = (mine.first + step) % packs.count;
    lane.outbox(i / piece)[i % piece] = span.load(packs.first + i);
  }
  if (!lane.exchange()) return false;
  for (uint32_t i = threadIdx.x; i < mine.count; i += blockDim.x) {
    send_to_all(team, lane, i, sum_of<Format>(lane, ranks, i));
  }
  if (!lane.exchange()) return false;
  for (uint32_t i = threadIdx.x; i < packs.count; i += blockDim.x) {
    span.store(packs.first + i, lane.inbox(i / piece)[i % piece]);
  }
  return true;
}

// Sums in a fixed order. The number of threads must be a power of two.
DEVICE_INLINE float sum_over_block(float value) {
  float* sums = block_floats<kMaxThreads>();
  __syncthreads();  // the last sum has been read
  sums[threadIdx.x] = value;
  for (uint32_t half = blockDim.x / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) sums[threadIdx.x] += sums[threadIdx.x + half];
  }
  __syncthreads();
  return sums[0];
}

// As on a CPU, the norm is that of the new residual as it is stored.
template <class Format>
DEVICE_INLINE void add_rms_norm(const Work& work, uint32_t row) {
  using Wide = FloatPack<Format>;
  const Span values{work.tensor + row * work.row_bytes, work.row_bytes};
  const Span residual{work.other + row * work.row_bytes, work.row_bytes};
  const Span weight{const_cast<char*>(work.weight), work.row_bytes};

  float squares = 0;
  for (uint32_t i = threadIdx.x; i < values.packs(); i += blockDim.x) {
    Wide sum(values.load(i));
    sum.add(Wide(residual.load(i)));
    const Pack stored = sum.rounded();
    residual.store(i, stored);
    const Wide x(stored);
#pragma unroll
    for (uint32_t k = 0; k < Wide::kCount; ++k) squares += x.values[k] * x.values[k];
  }
  const uint32_t columns = work.row_bytes / (Format::kBits / 8);
  const float scale = 1 / sqrtf(sum_over_block(squares) / columns + work.epsilon);
  for (uint32_t i = threadIdx.x; i < values.packs(); i += blockDim.x) {
    Wide x(residual.load(i));
    const Wide w(weight.load(i));
#pragma unroll
    for (uint32_t k = 0; k < Wide::kCount; ++k) x.values[k] = x.values[k] * scale * w.values[k];
    values.store(i, x.rounded());
  }
}

template <class Format>
__global__ void __launch_bounds__(kMaxThreads, 1) reduce(const __grid_constant__ Launch launch) {
  const Team& team = launch.team;
  const Work& work = launch.work;
  Lane lane(team, launch.signature);
  if (!lane.enter()) return;

  const Range bytes = work.bytes_of(blockIdx.x, gridDim.x);
  const Span span{work.tensor + bytes.first, bytes.count};
  const uint32_t each = team.geometry.slot_packs * (work.shots == 1 ? 1 : team.geometry.ranks);
  for (uint32_t chunk = 0; chunk * each < span.packs(); ++chunk) {
    const Range packs = part_of(span.packs(), each, chunk);
    const bool done = work.shots == 1 ? one_shot<Format>(team, lane, span, packs)
                                      : two_shot<Format>(team, lane, span, packs);
    if (!done) return;
  }
  lane.leave();  // Its barrier also makes the sums visible to the whole block.

  if (work.kind != kAllReduceRmsNorm) return;
  const Range rows = work.units_of(blockIdx.x, gridDim.x);
  for (uint32_t i = 0; i < rows.count; ++i) add_rms_norm<Format>(work, rows.first + i);
}

// Row t of rank s's matrix for this rank becomes row t * ranks + s of the result, which must not
// overlap the input.
__global__ void __launch_bounds__(kMaxThreads, 1) transpose(const __grid_constant__ Launch launch) {
  const Team& team = launch.team;
  const Work& work = launch.work;
  Lane lane(team, launch.signature);
  if (!lane.enter()) return;

  const uint32_t ranks = team.geometry.ranks, each = team.geometry.slot_packs;
  const uint32_t width = work.row_packs();
  const Range share = work.units_of(blockIdx.x, gridDim.x);
  for (uint32_t chunk = 0; chunk * each < share.count; ++chunk) {
    const Range packs = part_of(share.count, each, chunk);
    const uint32_t first = share.first + packs.first;
    for (uint32_t k = threadIdx.x; k < packs.count * ranks; k += blockDim.x) {
      const uint32_t peer = staggered_peer(team, k / packs.count), i = k % packs.count;
      const uint32_t row = peer * work.rows + (first + i) / width;
      const Span from{work.tensor + row * work.row_bytes, work.row_bytes};
      lane.outbox(peer)[i] = from.load((first + i) % width);
    }
    if (!lane.exchange()) return;
    for (uint32_t k = threadIdx.x; k < packs.count * ranks; k += blockDim.x) {
      const uint32_t source = k / packs.count, i = k % packs.count;
      const uint32_t row = (first + i) / width * ranks + source;
      const Span to{work.other + row * work.row_bytes, work.row_bytes};
      to.store((first + i) % width, lane.inbox(source)[i]);
    }
  }
  lane.leave();
}

}  // namespace paddle_comm::gpu
