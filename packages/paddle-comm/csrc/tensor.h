// A view of a tensor in host memory, in DLPack's terms.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

namespace paddle_comm {

constexpr int kMaxDims = 12;
constexpr size_t kLineBytes = 64;

struct DType {
  enum Code : uint8_t { kInt = 0, kUInt = 1, kFloat = 2, kBFloat = 4, kComplex = 5, kBool = 6 };
  uint8_t code;
  uint8_t bits;

  size_t bytes() const { return bits / 8; }
  std::string name() const;
  // Returns text such as `3 float32 elements`.
  std::string count(size_t total_bytes) const;
  bool operator==(DType other) const { return code == other.code && bits == other.bits; }
};

struct Span {
  std::byte* data;
  size_t bytes;
};

struct Tensor {
  std::byte* data;
  DType dtype;
  int ndim;
  int64_t shape[kMaxDims];
  int64_t strides[kMaxDims];  // in elements

  // Returns a vector of the elements in `span`.
  static Tensor vector(Span span, DType dtype);

  // Returns a row-major tensor of the same dtype and shape.
  Tensor contiguous_at(std::byte* memory) const;

  size_t bytes() const;
  bool is_contiguous() const;
  // Returns whether the dimensions interleave, as they must for two elements to share an address.
  bool overlaps_itself() const;
  bool overlaps(const Tensor& other) const;
  // A quick test, which is also true of views that only interleave.
  bool may_overlap(const Tensor& other) const;
};

// A tensor's values in row-major order. A contiguous tensor is used in place, and any other is
// copied.
class Contiguous {
 public:
  // `kReplace` always makes a copy, so the tensor stays as it is until `write_back`.
  enum Use { kRead, kOverwrite, kReplace };
  explicit Contiguous(const Tensor& tensor, Use use = kRead);
  std::byte* data() const { return copy_ ? copy_.get() : tensor_.data; }
  Span span() const { return {data(), tensor_.bytes()}; }
  void write_back() const;

 private:
  const Tensor& tensor_;
  std::unique_ptr<std::byte[]> copy_;
};

}  // namespace paddle_comm
