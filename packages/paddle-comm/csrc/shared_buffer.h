// Memory for a tensor that the other ranks of its host can read and write directly.
#pragma once

#include <map>
#include <memory>

#include "exchange.h"
#include "lane.h"

namespace paddle_comm {

// This rank's part of an allocation that several ranks made together, and its view of theirs.
class SharedBuffer {
 public:
  // A collective. Every rank gets `tensor.bytes()` of zeros, which must be more than none.
  static std::shared_ptr<SharedBuffer> create(Exchange& exchange, const Tensor& tensor);
  // Returns the buffer of this process that holds all of `span`, or null.
  static std::shared_ptr<const SharedBuffer> holding(Span span);

  SharedBuffer(const SharedBuffer&) = delete;
  SharedBuffer& operator=(const SharedBuffer&) = delete;
  // Frees this rank's part at once, although other ranks still map it.
  ~SharedBuffer();

  // It is the same on every rank, and differs between allocations.
  uint64_t id() const { return id_; }
  std::byte* data() const { return own_->data(); }
  // Returns a rank's part, or null if that rank has none.
  std::byte* data_of(int global_rank) const;

 private:
  SharedBuffer() = default;

  uint64_t id_ = 0;
  std::map<int, std::unique_ptr<Segment>> parts_;
  Segment* own_ = nullptr;
  const unsigned fork_generation_ = fork_generation();
};

}  // namespace paddle_comm
