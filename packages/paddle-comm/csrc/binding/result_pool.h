// Memory for large results. The C library returns such blocks to the kernel when they are freed, so
// each result would pay a page fault for every 4 KiB, which costs more than the collective.
#pragma once

#include <cstddef>
#include <list>
#include <memory>
#include <mutex>

#include "lane.h"

namespace paddle_comm {

// Several threads may use it at once.
class ResultPool : public std::enable_shared_from_this<ResultPool> {
 public:
  // The C library reuses smaller blocks by itself.
  static constexpr size_t kMinBytes = 64 << 10;

  // Returns uninitialized memory. It goes back to the pool, if that still exists, or to the kernel.
  std::shared_ptr<std::byte> allocate(size_t bytes);

 private:
  struct Unmap {
    size_t bytes;
    void operator()(std::byte* data) const;
  };
  using Block = std::unique_ptr<std::byte, Unmap>;

  Block take(size_t bytes);
  void keep(Block block);

  std::mutex mutex_;
  std::list<Block> spare_;  // the most recently used is first
  size_t spare_bytes_ = 0;
  const unsigned fork_generation_ = fork_generation();
};

}  // namespace paddle_comm
