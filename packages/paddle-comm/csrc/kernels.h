// Vectorized arithmetic. The results are bitwise identical on every instruction set.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "call.h"
#include "tensor.h"

namespace paddle_comm {

struct Operands {
  const std::byte* const* sources;
  int source_count;
  std::byte* const* targets;  // each gets the result, and may also be a source
  int target_count;
  size_t bytes;
  int divisor;  // of an average
};

// Combines the sources in order. 16-bit floats accumulate in float32 and round once, integers
// wrap, and a NaN propagates through a maximum or a minimum.
using Reduce = void (*)(const Operands& operands);

// For each row: adds `values` to `residual`, and puts the RMS norm of that sum in `values`.
using AddRmsNorm = void (*)(std::byte* values, std::byte* residual, const std::byte* weight,
                            size_t rows, size_t row_bytes, double epsilon);

// Works like memcpy, but is faster for lines that are in another core's cache.
using Copy = void(const std::byte* from, size_t bytes, std::byte* to);

// Copies `slot` to `out`, and `next` to `slot`, in one pass. A fetch from memory then overlaps one
// from another core.
using Refill = void(std::byte* slot, std::byte* out, size_t out_bytes, const std::byte* next,
                    size_t next_bytes);

// `reduce` and `add_rms_norm` return null for an unsupported dtype.
struct Kernels {
  const char* name;
  Copy* copy;
  Copy* copy_uncached;  // writes past the cache, and so need not read the old lines first
  Refill* refill;
  Reduce (*reduce)(DType, Op);
  AddRmsNorm (*add_rms_norm)(DType);
};

// Returns the kernels of each instruction set that this processor has, best first.
std::vector<Kernels> available_kernels();

// Returns the kernels of the named instruction set, or of the best one if `name` is empty.
Kernels find_kernels(const std::string& name);

}  // namespace paddle_comm
