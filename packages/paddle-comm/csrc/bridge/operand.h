// Reads Paddle's tensors as the core's. Invalid ones throw `std::invalid_argument`.
#pragma once

#include <cstring>
#include <stdexcept>

#include "call.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/distributed/types.h"

namespace paddle_comm {

inline void require(bool holds, const char* reason) {
  if (!holds) throw std::invalid_argument(reason);
}

inline DType dtype_of(phi::DataType dtype) {
  using Kind = phi::DataType;
  const uint8_t bits = 8 * phi::SizeOf(dtype);
  constexpr uint8_t kFloat8E4M3 = 10, kFloat8E5M2 = 12;  // DLPack's codes
  switch (dtype) {
    case Kind::BOOL: return {DType::kBool, bits};
    case Kind::INT8:
    case Kind::INT16:
    case Kind::INT32:
    case Kind::INT64: return {DType::kInt, bits};
    case Kind::UINT8:
    case Kind::UINT16:
    case Kind::UINT32:
    case Kind::UINT64: return {DType::kUInt, bits};
    case Kind::FLOAT16:
    case Kind::FLOAT32:
    case Kind::FLOAT64: return {DType::kFloat, bits};
    case Kind::BFLOAT16: return {DType::kBFloat, bits};
    case Kind::COMPLEX64:
    case Kind::COMPLEX128: return {DType::kComplex, bits};
    case Kind::FLOAT8_E4M3FN: return {kFloat8E4M3, bits};
    case Kind::FLOAT8_E5M2: return {kFloat8E5M2, bits};
    default: throw std::invalid_argument("a tensor has no numeric dtype");
  }
}

// An argument of a call. It keeps the tensor's memory alive, since the call may run later.
class Operand {
 public:
  explicit Operand(const phi::DenseTensor& tensor) : memory_(tensor.Holder()) {
    const auto& shape = tensor.dims();
    const auto& strides = tensor.strides();
    view_.dtype = dtype_of(tensor.dtype());
    if (tensor.numel() == 0) return;
    require(tensor.initialized(), "a tensor has no memory");
    require(tensor.place().GetType() == phi::AllocationType::CPU, "a tensor is not on the CPU");
    view_.data = static_cast<std::byte*>(const_cast<void*>(tensor.data()));
    view_.shape[0] = tensor.numel();
    if (tensor.meta().is_contiguous()) return;
    view_.ndim = shape.size();
    for (int dim = 0; dim < shape.size(); ++dim) {
      view_.shape[dim] = shape[dim];
      view_.strides[dim] = strides[dim];
    }
  }

  // Returns `count` elements from `offset` on, or all of them if `count` is not positive.
  Operand part(int64_t offset, int64_t count) const {
    if (count <= 0) return *this;
    require(view_.is_contiguous(), "a part of a tensor needs it to be contiguous");
    require(offset >= 0 && (offset + count) * width() <= bytes(), "a part is outside its tensor");
    Operand part = *this;
    part.view_ = Tensor::vector({view_.data + offset * width(), count * width()}, dtype());
    return part;
  }

  const Tensor& view() const { return view_; }
  DType dtype() const { return view_.dtype; }
  size_t width() const { return dtype().bytes(); }
  size_t bytes() const { return view_.bytes(); }

 private:
  std::shared_ptr<phi::Allocation> memory_;
  Tensor view_{nullptr, {}, 1, {0}, {1}};
};

// An operand's values as a contiguous vector, while a call runs.
class Values {
 public:
  explicit Values(const Operand& operand, Contiguous::Use use = Contiguous::kRead)
      : flat_(operand.view(), use), span_{flat_.data(), operand.bytes()}, dtype_(operand.dtype()) {}

  Span span() const { return span_; }
  Tensor vector() const { return vector(dtype_); }
  Tensor vector(DType dtype) const { return Tensor::vector(span_, dtype); }
  void write_back() const { flat_.write_back(); }

  void assign(const Values& other) const {
    if (span_.bytes && span_.data != other.span_.data) {
      std::memmove(span_.data, other.span_.data, span_.bytes);
    }
  }

  // Copies these values aside if writing to `output` could change them.
  void keep_apart_from(Span output) {
    if (span_.data >= output.data + output.bytes || output.data >= span_.data + span_.bytes) return;
    if (copy_) return;
    copy_.reset(new std::byte[span_.bytes]);
    span_.data = static_cast<std::byte*>(std::memcpy(copy_.get(), span_.data, span_.bytes));
  }

 private:
  Contiguous flat_;
  Span span_;
  DType dtype_;
  std::unique_ptr<std::byte[]> copy_;
};

// How the core's kernels apply one of Paddle's ops to a dtype.
struct Reduction {
  DType dtype;
  Op op;

  Reduction(DType given, phi::distributed::ReduceOp given_op) : dtype(given) {
    constexpr Op kOps[] = {Op::kSum, Op::kMax, Op::kMin, Op::kProduct, Op::kAverage};
    require(static_cast<size_t>(given_op) < std::size(kOps), "the op is unknown");
    op = kOps[static_cast<size_t>(given_op)];
    const bool is_float = dtype.code == DType::kFloat || dtype.code == DType::kBFloat;
    if (dtype.code == DType::kComplex) {
      require(op == Op::kSum || op == Op::kAverage,
              "complex numbers have only a sum and an average");
      dtype = {DType::kFloat, static_cast<uint8_t>(dtype.bits / 2)};
    } else if (!is_float) {
      require(dtype.code <= DType::kBool, "cast 8-bit floats to 16 bits or more to reduce them");
      require(op != Op::kAverage, "an average needs floats. Cast it, or sum and then divide");
    }
    if (dtype.code == DType::kBool) {  // a sum is "any", and a product is "all"
      dtype.code = DType::kUInt;
      op = op == Op::kSum || op == Op::kMax ? Op::kMax : Op::kMin;
    }
  }
};

}  // namespace paddle_comm
