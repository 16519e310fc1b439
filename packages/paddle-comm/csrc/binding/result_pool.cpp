#include "result_pool.h"

#include <sys/mman.h>

namespace paddle_comm {
namespace {

constexpr size_t kMaxSpareBytes = size_t{1} << 30;

// Four sizes for each power of two let results of nearly one size share their blocks.
size_t round_up(size_t bytes) {
  size_t step = ResultPool::kMinBytes / 4;
  while (bytes / 8 >= step) step *= 2;
  return (bytes + step - 1) / step * step;
}

}  // namespace

void ResultPool::Unmap::operator()(std::byte* data) const { munmap(data, bytes); }

std::shared_ptr<std::byte> ResultPool::allocate(size_t bytes) {
  bytes = round_up(bytes);
  const auto give_back = [pool = weak_from_this(), bytes](std::byte* data) {
    Block block(data, Unmap{bytes});
    if (const auto owner = pool.lock()) owner->keep(std::move(block));
  };
  return {take(bytes).release(), give_back};
}

ResultPool::Block ResultPool::take(size_t bytes) {
  if (fork_generation() == fork_generation_) {  // a child may have inherited the mutex locked
    const std::lock_guard lock(mutex_);
    for (auto spare = spare_.begin(); spare != spare_.end(); ++spare) {
      if (spare->get_deleter().bytes != bytes) continue;
      Block block = std::move(*spare);
      spare_.erase(spare);
      spare_bytes_ -= bytes;
      return block;
    }
  }
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) throw std::bad_alloc();
  madvise(data, bytes, MADV_HUGEPAGE);
  return Block(static_cast<std::byte*>(data), Unmap{bytes});
}

void ResultPool::keep(Block block) {
  const size_t bytes = block.get_deleter().bytes;
  if (bytes > kMaxSpareBytes || fork_generation() != fork_generation_) return;
  const std::lock_guard lock(mutex_);
  spare_.push_front(std::move(block));
  for (spare_bytes_ += bytes; spare_bytes_ > kMaxSpareBytes; spare_.pop_back()) {
    spare_bytes_ -= spare_.back().get_deleter().bytes;
  }
}

}  // namespace paddle_comm
