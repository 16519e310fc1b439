// The lookup in a table whose rows are sharded. Paddle's CPU kernels lack bfloat16, and clear the
// gradient as if it were always float32.
#pragma once

#include <cstring>

#include "elements.h"
#include "paddle/phi/backends/cpu/cpu_context.h"

namespace paddle_comm {

// The shard starts at row `first` of `all_rows`, which is negative if unknown.
inline void c_embedding(const phi::CPUContext& context, const phi::DenseTensor& table,
                        const phi::DenseTensor& ids, int64_t first, int64_t all_rows,
                        phi::DenseTensor* out) {
  auto* result = static_cast<std::byte*>(allocate_zeros(context, out, table.dtype()));
  const size_t bytes = table.dims()[1] * phi::SizeOf(table.dtype());
  for (int64_t i = 0; i < ids.numel(); ++i) {
    const int64_t id = index_at(ids, i), row = id - first;
    PADDLE_ENFORCE(id >= 0 && (all_rows < 0 || id < all_rows),
                   common::errors::InvalidArgument("The id %d is outside the embedding.", id));
    if (row < 0 || row >= table.dims()[0]) continue;
    std::memcpy(result + i * bytes, static_cast<const std::byte*>(table.data()) + row * bytes,
                bytes);
  }
}

inline void c_embedding_grad(const phi::CPUContext& context, const phi::DenseTensor& table,
                             const phi::DenseTensor& ids, const phi::DenseTensor& out_gradient,
                             int64_t first, phi::DenseTensor* out) {
  const phi::DataType dtype = out_gradient.dtype();
  void* result = allocate_zeros(context, &out->Resize(table.dims()), dtype);
  for_float_type(phi::dtype::ToReal(dtype), [&](auto element, auto) {
    using T = decltype(element);
    const int64_t width = table.dims()[1] * phi::SizeOf(dtype) / sizeof(T);
    for (int64_t i = 0; i < ids.numel(); ++i) {
      const int64_t row = index_at(ids, i) - first;
      if (row < 0 || row >= table.dims()[0]) continue;
      const T* terms = static_cast<const T*>(out_gradient.data()) + i * width;
      T* sums = static_cast<T*>(result) + row * width;
      for (int64_t column = 0; column < width; ++column) sums[column] += terms[column];
    }
  });
}

}  // namespace paddle_comm
