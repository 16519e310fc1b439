#include "formats.h"

namespace paddle_comm::ISA {
namespace {

// This distance hides the latency of fetching a line from another core, even across pages.
constexpr size_t kPrefetchBytes = 2048;

// It stops at the end of the data. A prefetch from an unmapped page walks the page tables each
// time.
INLINE void prefetch(const std::byte* from, size_t bytes_left) {
  if (bytes_left > kPrefetchBytes) __builtin_prefetch(from + kPrefetchBytes, 0, 2);
}

template <Op kOp, class Wide>
INLINE Wide combine(Wide total, Wide next) {
  if constexpr (kOp == Op::kMax) return (next > total) | (next != next) ? next : total;
  if constexpr (kOp == Op::kMin) return (next < total) | (next != next) ? next : total;
  if constexpr (kOp == Op::kProduct) return total * next;
  return total + next;
}

// Reduces kVectors vectors at `offset`, reading `bytes` of each.
template <class Format, Op kOp, size_t kVectors>
INLINE void reduce_at(const Operands& operands, size_t offset, size_t bytes) {
  constexpr size_t step = sizeof(typename Format::Stored);
  typename Format::Wide totals[kVectors][Format::kParts];
  const auto take = [&](int source, bool first) {
    const std::byte* from = operands.sources[source] + offset;
    for (size_t line = 0; line + kLineBytes <= kVectors * step; line += kLineBytes) {
      prefetch(from + line, operands.bytes - offset - line);
    }
    for (size_t i = 0; i < kVectors; ++i) {
      const auto stored = load<Format>(from + i * step, bytes);
      for (size_t part = 0; part < Format::kParts; ++part) {
        const auto next = Format::widen(stored, part);
        totals[i][part] = first ? next : combine<kOp>(totals[i][part], next);
      }
    }
  };
  take(0, true);
  for (int source = 1; source < operands.source_count; ++source) take(source, false);

  typename Format::Stored results[kVectors];
  for (size_t i = 0; i < kVectors; ++i) {
    if constexpr (kOp == Op::kAverage) {
      for (auto& total : totals[i]) total /= static_cast<typename Format::Scalar>(operands.divisor);
    }
    results[i] = Format::narrow(totals[i]);
  }
  for (int target = 0; target < operands.target_count; ++target) {
    std::byte* to = operands.targets[target] + offset;
    for (size_t i = 0; i < kVectors; ++i) store(to + i * step, results[i], bytes);
  }
}

template <Op kOp>
struct Reduction {
  template <class Format>
  static void of(const Operands& given) {
    const Operands operands = given;  // a local copy, which no store can alias
    constexpr size_t one = sizeof(typename Format::Stored), vectors = 4 * kWidth / one;
    size_t at = 0;
    for (; at + vectors * one <= operands.bytes; at += vectors * one) {
      reduce_at<Format, kOp, vectors>(operands, at, one);
    }
    for (; at + one <= operands.bytes; at += one) reduce_at<Format, kOp, 1>(operands, at, one);
    if (at < operands.bytes) reduce_at<Format, kOp, 1>(operands, at, operands.bytes - at);
  }
};

template <Op kOp, class... Integers>
Reduce for_integer_width(int bits) {
  Reduce found = nullptr;
  ((bits == 8 * sizeof(Integers) && (found = Reduction<kOp>::template of<Plain<Integers>>)), ...);
  return found;
}

template <Op kOp>
Reduce for_dtype(DType dtype) {
  if constexpr (kOp != Op::kAverage) {
    // A signed sum or product is the unsigned one, which may wrap.
    if constexpr (kOp == Op::kMax || kOp == Op::kMin) {
      if (dtype.code == DType::kInt) {
        return for_integer_width<kOp, int8_t, int16_t, int32_t, int64_t>(dtype.bits);
      }
    }
    if (dtype.code == DType::kInt || dtype.code == DType::kUInt) {
      return for_integer_width<kOp, uint8_t, uint16_t, uint32_t, uint64_t>(dtype.bits);
    }
  }
  return for_float<Reduction<kOp>>(dtype);
}

INLINE void copy_line(const std::byte* from, size_t bytes_left, std::byte* to) {
  prefetch(from, bytes_left);
  for (size_t at = 0; at < kLineBytes; at += kWidth) {
    store(to + at, load<Plain<uint32_t>>(from + at, kWidth), kWidth);
  }
}

}  // namespace

void copy(const std::byte* from, size_t bytes, std::byte* to) {
  size_t at = 0;
  for (; at + kLineBytes <= bytes; at += kLineBytes) copy_line(from + at, bytes - at, to + at);
  if (at < bytes) std::memcpy(to + at, from + at, bytes - at);
}

void copy_uncached(const std::byte* from, size_t bytes, std::byte* to) {
  size_t at = 0;
#ifdef __AVX2__
  if (bytes < kPrefetchBytes) return copy(from, bytes, to);
  at = -reinterpret_cast<uintptr_t>(to) % kLineBytes;
  std::memcpy(to, from, at);
  for (; at + kLineBytes <= bytes; at += kLineBytes) {
    prefetch(from + at, bytes - at);
    for (size_t half = at; half < at + kLineBytes; half += sizeof(__m256i)) {
      const __m256i vector = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + half));
      _mm256_stream_si256(reinterpret_cast<__m256i*>(to + half), vector);
    }
  }
  _mm_sfence();
#endif
  copy(from + at, bytes - at, to + at);
}

void refill(std::byte* slot, std::byte* out, size_t out_bytes, const std::byte* next,
            size_t next_bytes) {
  size_t at = 0;
  for (; at + kLineBytes <= out_bytes && at + kLineBytes <= next_bytes; at += kLineBytes) {
    copy_line(slot + at, out_bytes - at, out + at);
    copy_line(next + at, next_bytes - at, slot + at);
  }
  copy(slot + at, out_bytes - at, out + at);
  copy(next + at, next_bytes - at, slot + at);
}

Reduce reduce(DType dtype, Op op) {
  switch (op) {
    case Op::kSum: return for_dtype<Op::kSum>(dtype);
    case Op::kAverage: return for_dtype<Op::kAverage>(dtype);
    case Op::kMax: return for_dtype<Op::kMax>(dtype);
    case Op::kMin: return for_dtype<Op::kMin>(dtype);
    case Op::kProduct: return for_dtype<Op::kProduct>(dtype);
  }
  return nullptr;
}

}  // namespace paddle_comm::ISA
