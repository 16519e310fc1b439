// Vectorized reductions.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "tensor.h"

namespace paddle_comm {

// Adds `bytes` of each of the `count` sources, in order, into `out`, and into `echo` unless it is
// null. 16-bit floats accumulate in float32 and round once; integers wrap. `out` may be a source.
using Sum = void (*)(const std::byte* const* sources, int count, std::byte* out, std::byte* echo,
                     size_t bytes);

struct Kernels {
  const char* name;
  Sum (*sum)(DType);  // null for a dtype that cannot be added
};

// The instruction sets that this processor has, best first.
std::vector<Kernels> available_kernels();

// The named set, or the best one for an empty name.
Kernels find_kernels(const std::string& name);

}  // namespace paddle_comm
