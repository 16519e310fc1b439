#include "tensor.h"

#include <algorithm>
#include <cstring>

namespace paddle_comm {
namespace {

// Calls visit(address, bytes) on each run of adjacent elements, in row-major order.
template <class Visit>
void for_each_run(const Tensor& tensor, int dim, std::byte* at, Visit& visit) {
  const auto width = static_cast<int64_t>(tensor.dtype.bytes());
  if (dim == tensor.ndim) return visit(at, width);
  if (dim == tensor.ndim - 1 && tensor.strides[dim] == 1) {
    return visit(at, tensor.shape[dim] * width);
  }
  for (int64_t i = 0; i < tensor.shape[dim]; ++i) {
    for_each_run(tensor, dim + 1, at + i * tensor.strides[dim] * width, visit);
  }
}

}  // namespace

std::string DType::name() const {
  static const char* const names[] = {"int", "uint", "float", "handle", "bfloat", "complex"};
  if (code == kBool) return "bool";
  if (code > kBool) return "float" + std::to_string(bits) + " (kind " + std::to_string(code) + ")";
  return names[code] + std::to_string(bits);
}

size_t Tensor::bytes() const {
  size_t total = dtype.bytes();
  for (int dim = 0; dim < ndim; ++dim) total *= shape[dim];
  return total;
}

bool Tensor::is_contiguous() const {
  int64_t expected = 1;
  for (int dim = ndim - 1; dim >= 0; --dim) {
    if (shape[dim] != 1 && strides[dim] != expected) return bytes() == 0;
    expected *= shape[dim];
  }
  return true;
}

Tensor Tensor::blocks(int axis, int count) const {
  Tensor view = *this;
  view.ndim = ndim + 1;
  std::copy_n(shape, ndim, view.shape + 1);
  std::copy_n(strides, ndim, view.strides + 1);
  view.shape[0] = count;
  view.shape[axis + 1] = shape[axis] / count;
  view.strides[0] = view.shape[axis + 1] * strides[axis];
  return view;
}

Flat::Flat(const Tensor& tensor, Use use) : tensor_(tensor) {
  if (tensor.is_contiguous()) return;
  copy_.reset(new std::byte[tensor.bytes()]);
  if (use == kOverwrite) return;
  auto gather = [to = copy_.get()](std::byte* run, size_t bytes) mutable {
    std::memcpy(to, run, bytes);
    to += bytes;
  };
  for_each_run(tensor, 0, tensor.data, gather);
}

void Flat::write_back() const {
  if (!copy_) return;
  auto scatter = [from = copy_.get()](std::byte* run, size_t bytes) mutable {
    std::memcpy(run, from, bytes);
    from += bytes;
  };
  for_each_run(tensor_, 0, tensor_.data, scatter);
}

}  // namespace paddle_comm
