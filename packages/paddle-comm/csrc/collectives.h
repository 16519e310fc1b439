// The collectives, as sequences of rounds. Any size streams through the fixed buffers.
#pragma once

#include <vector>

#include "exchange.h"
#include "kernels.h"

namespace paddle_comm {

class Collectives {
 public:
  Collectives(Exchange exchange, Kernels kernels);

  const Exchange& exchange() const { return exchange_; }
  const Kernels& kernels() const { return kernels_; }

  // Sums in place, in rank order, so that no element's bits depend on the tensor around it.
  void all_reduce(const Tensor& tensor);
  // Only checks that every rank is about to reduce a tensor like this one by other means.
  void announce_all_reduce(const Tensor& tensor);
  // Block s of `output` becomes this rank's block of rank s's `input`. `output` is like `input`,
  // and contiguous.
  void all_to_all(const Tensor& input, const Tensor& output);
  void barrier();

 private:
  void reduce_all_everywhere(const Call& call, Sum sum, std::byte* data, size_t bytes);
  void reduce_a_share_each(const Call* call, Sum sum, std::byte* data, size_t bytes);
  void point_sources_at(size_t offset, const std::byte* mine);
  [[noreturn]] void refuse(const Call& call, const std::string& reason);

  Exchange exchange_;
  Kernels kernels_;
  std::vector<const std::byte*> sources_;
};

}  // namespace paddle_comm
