// Reads the elements of Paddle's tensors, in the kernels that also compute.
#pragma once

#include <cstring>
#include <stdexcept>

#include "paddle/phi/backends/cpu/cpu_context.h"
#include "paddle/phi/common/type_traits.h"
#include "paddle/phi/core/dense_tensor.h"

namespace paddle_comm {

// Calls visit(T{}, Wide{}), with the type of the elements and the type in which to compute.
template <class Visit>
void for_float_type(phi::DataType dtype, Visit visit) {
  switch (dtype) {
    case phi::DataType::FLOAT16: return visit(phi::dtype::float16{}, float{});
    case phi::DataType::BFLOAT16: return visit(phi::dtype::bfloat16{}, float{});
    case phi::DataType::FLOAT32: return visit(float{}, float{});
    case phi::DataType::FLOAT64: return visit(double{}, double{});
    default: throw std::invalid_argument("the values must be floats");
  }
}

// Allocates `tensor`, and returns its memory, which is zero.
inline void* allocate_zeros(const phi::CPUContext& context, phi::DenseTensor* tensor,
                            phi::DataType dtype) {
  void* data = context.Alloc(tensor, dtype);
  return tensor->numel() ? std::memset(data, 0, tensor->numel() * phi::SizeOf(dtype)) : data;
}

inline int64_t index_at(const phi::DenseTensor& indices, int64_t at) {
  const bool is_narrow = indices.dtype() == phi::DataType::INT32;
  return is_narrow ? indices.data<int32_t>()[at] : indices.data<int64_t>()[at];
}

}  // namespace paddle_comm
