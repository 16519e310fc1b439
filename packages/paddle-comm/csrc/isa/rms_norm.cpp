#include "formats.h"

namespace paddle_comm::ISA {
namespace {

// Each position in a block has its own sum of squares, so the order of the additions is the same
// at every vector width.
constexpr size_t kBlockBytes = 128;

template <class Format>
class Row {
  using Scalar = typename Format::Scalar;
  using Stored = typename Format::Stored;
  using Wide = typename Format::Wide;
  static constexpr size_t kStep = sizeof(Stored), kParts = Format::kParts;
  static constexpr size_t kVectors = kBlockBytes / kStep;

 public:
  Row(std::byte* values, std::byte* residual, size_t bytes)
      : values_(values), residual_(residual), bytes_(bytes) {}

  // Returns the mean square of the new residual, as it is stored.
  INLINE Scalar add_to_residual() const {
    Wide squares[kParts][kVectors] = {};
    const auto add = [&](size_t i, size_t at, size_t bytes) {
      const Stored a = load<Format>(values_ + at, bytes), b = load<Format>(residual_ + at, bytes);
      Wide sum[kParts];
      for (size_t p = 0; p < kParts; ++p) sum[p] = Format::widen(a, p) + Format::widen(b, p);
      const Stored rounded = Format::narrow(sum);
      store(residual_ + at, rounded, bytes);
      for (size_t p = 0; p < kParts; ++p) {
        squares[p][i] += Format::widen(rounded, p) * Format::widen(rounded, p);
      }
    };
    size_t at = 0;
    for (; at + kBlockBytes <= bytes_; at += kBlockBytes) {
      for (size_t i = 0; i < kVectors; ++i) add(i, at + i * kStep, kStep);
    }
    for (size_t i = 0; i < kVectors; ++i, at += kStep) {
      if (at < bytes_) add(i, at, bytes_ - at < kStep ? bytes_ - at : kStep);
    }

    Scalar sums[sizeof squares / sizeof(Scalar)];
    std::memcpy(sums, squares, sizeof sums);
    for (size_t half = sizeof sums / sizeof(Scalar) / 2; half > 0; half /= 2) {
      for (size_t i = 0; i < half; ++i) sums[i] += sums[half + i];
    }
    return sums[0] / static_cast<Scalar>(bytes_ / Format::kElementBytes);
  }

  INLINE void write_scaled(Scalar scale, const std::byte* weight) const {
    const auto write = [&](size_t at, size_t bytes) {
      const Stored x = load<Format>(residual_ + at, bytes), w = load<Format>(weight + at, bytes);
      Wide y[kParts];
      for (size_t p = 0; p < kParts; ++p) y[p] = Format::widen(x, p) * scale * Format::widen(w, p);
      const Stored rounded = Format::narrow(y);
      store(values_ + at, rounded, bytes);
    };
    size_t at = 0;
    for (; at + kStep <= bytes_; at += kStep) write(at, kStep);
    if (at < bytes_) write(at, bytes_ - at);
  }

 private:
  std::byte* const values_;
  std::byte* const residual_;
  const size_t bytes_;
};

struct Norm {
  template <class Format>
  static void of(std::byte* values, std::byte* residual, const std::byte* weight, size_t rows,
                 size_t row_bytes, double epsilon) {
    for (size_t at = 0; at < rows * row_bytes; at += row_bytes) {
      const Row<Format> row(values + at, residual + at, row_bytes);
      const double mean_square = row.add_to_residual();
      row.write_scaled(1 / __builtin_sqrt(mean_square + epsilon), weight);
    }
  }
};

}  // namespace

AddRmsNorm add_rms_norm(DType dtype) { return for_float<Norm>(dtype); }

}  // namespace paddle_comm::ISA
