#include "tensor.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <vector>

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

using Extent = std::pair<const std::byte*, const std::byte*>;

// Returns the addresses from a non-empty tensor's lowest element to just past its highest.
Extent extent_of(const Tensor& tensor) {
  const auto width = static_cast<int64_t>(tensor.dtype.bytes());
  Extent extent{tensor.data, tensor.data + width};
  for (int dim = 0; dim < tensor.ndim; ++dim) {
    const int64_t reach = (tensor.shape[dim] - 1) * tensor.strides[dim] * width;
    (reach < 0 ? extent.first : extent.second) += reach;
  }
  return extent;
}

bool intersect(Extent a, Extent b) { return a.first < b.second && b.first < a.second; }

}  // namespace

std::string DType::name() const {
  static const char* const names[] = {"int", "uint", "float", "handle", "bfloat", "complex"};
  if (code == kBool) return "bool";
  if (code > kBool) return "float" + std::to_string(bits) + " (kind " + std::to_string(code) + ")";
  return names[code] + std::to_string(bits);
}

std::string DType::count(size_t total_bytes) const {
  return std::to_string(total_bytes / bytes()) + " " + name() + " elements";
}

Tensor Tensor::vector(Span span, DType dtype) {
  return {span.data, dtype, 1, {static_cast<int64_t>(span.bytes / dtype.bytes())}, {1}};
}

Tensor Tensor::contiguous_at(std::byte* memory) const {
  Tensor result = *this;
  result.data = memory;
  int64_t stride = 1;
  for (int dim = ndim - 1; dim >= 0; --dim) {
    result.strides[dim] = stride;
    stride *= shape[dim];
  }
  return result;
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

bool Tensor::overlaps_itself() const {
  if (is_contiguous()) return false;
  for (int dim = 0; dim < ndim; ++dim) {
    int64_t reach = 0;  // the extent of the dimensions that must fit in one step of `dim`
    for (int inner = 0; inner < ndim; ++inner) {
      const int64_t step = std::abs(strides[inner]);
      if (inner != dim && step <= std::abs(strides[dim])) reach += (shape[inner] - 1) * step;
    }
    if (shape[dim] > 1 && std::abs(strides[dim]) <= reach) return true;
  }
  return false;
}

bool Tensor::may_overlap(const Tensor& other) const {
  return bytes() && other.bytes() && intersect(extent_of(*this), extent_of(other));
}

bool Tensor::overlaps(const Tensor& other) const {
  if (!may_overlap(other)) return false;
  // Views of one tensor may interleave, as the left and right halves of a matrix do.
  std::vector<Extent> runs;
  auto add = [&](std::byte* run, size_t bytes) { runs.emplace_back(run, run + bytes); };
  for (const Tensor* tensor : {this, &other}) for_each_run(*tensor, 0, tensor->data, add);
  std::sort(runs.begin(), runs.end());
  return std::adjacent_find(runs.begin(), runs.end(), intersect) != runs.end();
}

Contiguous::Contiguous(const Tensor& tensor, Use use) : tensor_(tensor) {
  if (use != kReplace && tensor.is_contiguous()) return;
  copy_.reset(new std::byte[tensor.bytes()]);
  if (use != kRead) return;
  auto gather = [to = copy_.get()](std::byte* run, size_t bytes) mutable {
    std::memcpy(to, run, bytes);
    to += bytes;
  };
  for_each_run(tensor, 0, tensor.data, gather);
}

void Contiguous::write_back() const {
  if (!copy_) return;
  auto scatter = [from = copy_.get()](std::byte* run, size_t bytes) mutable {
    std::memcpy(run, from, bytes);
    from += bytes;
  };
  for_each_run(tensor_, 0, tensor_.data, scatter);
}

}  // namespace paddle_comm
