// Addresses each rank's block of a tensor that is split along any axis, with no copy.
#pragma once

#include <algorithm>

#include "pipeline.h"
#include "tensor.h"

namespace paddle_comm {

class Blocks {
 public:
  // `data` is contiguous, and joins `count` tensors of the shape of `block` along `axis`.
  Blocks(std::byte* data, const Tensor& block, int axis, int count)
      : data_(data), run_(block.dtype.bytes()), count_(count) {
    for (int dim = axis; dim < block.ndim; ++dim) run_ *= block.shape[dim];
  }

  // Calls visit(address, run) on the runs of adjacent bytes in a chunk of one block. `run.at`
  // counts from the start of the chunk.
  template <class Visit>
  void for_each_run(int block, Chunk chunk, Visit visit) const {
    if (chunk.bytes == 0) return;
    std::byte* row = data_ + (chunk.at / run_ * count_ + block) * run_;
    for (size_t done = 0, skip = chunk.at % run_; done < chunk.bytes; skip = 0) {
      const size_t bytes = std::min(run_ - skip, chunk.bytes - done);
      visit(row + skip, Chunk{done, bytes});
      done += bytes;
      if (done < chunk.bytes) row += count_ * run_;
    }
  }

 private:
  std::byte* data_;
  size_t run_, count_;
};

// A chunk, split at cache lines into a shard for each rank. The last shards may be short or empty.
class Shards {
 public:
  Shards(Chunk chunk, int count)
      : chunk_(chunk),
        each_((chunk.bytes + count * kLineBytes - 1) / (count * kLineBytes) * kLineBytes) {}

  Chunk operator[](int rank) const {
    const size_t start = std::min(rank * each_, chunk_.bytes);
    return {chunk_.at + start, std::min(each_, chunk_.bytes - start)};
  }

 private:
  Chunk chunk_;
  size_t each_;
};

}  // namespace paddle_comm
