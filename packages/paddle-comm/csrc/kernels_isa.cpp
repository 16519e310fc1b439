// Compiled once for each instruction set, into the namespace ISA.
//
// Call no inline function of another header here: the linker could give the whole program this
// file's copy of it, with instructions that the processor lacks.
#include <cstdint>
#include <cstring>

#include "kernels.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace paddle_comm::ISA {
namespace {

#if defined(__AVX512F__)
constexpr size_t kWidth = 64;
#elif defined(__AVX2__)
constexpr size_t kWidth = 32;
#else
constexpr size_t kWidth = 16;
#endif

using Floats = float __attribute__((vector_size(kWidth)));
using Ints = int32_t __attribute__((vector_size(kWidth)));
using Words = uint32_t __attribute__((vector_size(kWidth)));
using Shorts = uint16_t __attribute__((vector_size(kWidth / 2)));

// A format has a Stored vector, and converts it to and from the vector in which it accumulates.
template <class T>
struct Plain {
  typedef T Stored __attribute__((vector_size(kWidth)));
  static Stored widen(Stored value) { return value; }
  static Stored narrow(Stored value) { return value; }
};

// Each 32-bit lane holds two values. Splitting them by masks needs no shuffle.
struct BFloat16 {
  using Stored = Words;
  struct Pair {
    Floats low, high;
    void operator+=(const Pair& other) { low += other.low, high += other.high; }
  };

  static Pair widen(Words bits) { return {(Floats)(bits << 16), (Floats)(bits & 0xffff0000)}; }
  static Words narrow(Pair sum) { return round(sum.low) >> 16 | (round(sum.high) & 0xffff0000); }

  // To nearest even. A NaN here has zeros in its low half, so it cannot carry.
  static Words round(Floats value) { return (Words)value + 0x7fff + ((Words)value >> 16 & 1); }
};

struct Float16 {
  using Stored = Shorts;
#if defined(__AVX512F__)
  static Floats widen(Shorts bits) { return _mm512_maskz_cvtph_ps(0xffff, (__m256i)bits); }
  static Shorts narrow(Floats sum) { return (Shorts)_mm512_maskz_cvtps_ph(0xffff, sum, 0); }
#elif defined(__AVX2__)
  static Floats widen(Shorts bits) { return _mm256_cvtph_ps((__m128i)bits); }
  static Shorts narrow(Floats sum) { return (Shorts)_mm256_cvtps_ph(sum, 0); }
#else
  static constexpr uint32_t kRebias = (127 - 15) << 23;

  static Floats widen(Shorts half) {
    const Words bits = __builtin_convertvector(half, Words), size = bits & 0x7fff;
    const Words normal = (size << 13) + kRebias;
    const Words subnormal = (Words)(__builtin_convertvector((Ints)size, Floats) * 0x1p-24f);
    const Words result = size < 0x0400 ? subnormal : size < 0x7c00 ? normal : normal + kRebias;
    return (Floats)(result | (bits & 0x8000) << 16);
  }

  static Shorts narrow(Floats sum) {
    const Words size = (Words)sum & 0x7fffffff;
    const Words normal = (size - kRebias + 0xfff + (size >> 13 & 1)) >> 13;
    // At 0.5, a float's last place is worth one subnormal half, so the addition does the rounding.
    const Words subnormal = (Words)((Floats)size + 0.5f) - 0x3f000000;
    const Words beyond = 0x7c00 | ((Words)(size > 0x7f800000) & 0x0200);  // infinity or NaN
    const Words result = size < 0x38800000 ? subnormal : size < 0x47800000 ? normal : beyond;
    return __builtin_convertvector(result | ((Words)sum >> 16 & 0x8000), Shorts);
  }
#endif
};

// Sums kVectors vectors at `offset`. `bytes` may stop short in the last, which is then zero-padded.
template <class Format, size_t kVectors>
[[gnu::always_inline]] inline void sum_at(const std::byte* const* sources, int count, std::byte* out,
                                          std::byte* echo, size_t offset, size_t bytes) {
  using Stored = typename Format::Stored;
  const auto load = [&](int source, size_t i) {
    Stored value{};
    std::memcpy(&value, sources[source] + offset + i * sizeof(Stored), bytes / kVectors);
    return Format::widen(value);
  };
  decltype(load(0, 0)) totals[kVectors];
  for (size_t i = 0; i < kVectors; ++i) totals[i] = load(0, i);
  for (int source = 1; source < count; ++source) {
    for (size_t i = 0; i < kVectors; ++i) totals[i] += load(source, i);
  }
  for (size_t i = 0; i < kVectors; ++i) {
    const Stored value = Format::narrow(totals[i]);
    std::memcpy(out + offset + i * sizeof(Stored), &value, bytes / kVectors);
    if (echo) std::memcpy(echo + offset + i * sizeof(Stored), &value, bytes / kVectors);
  }
}

template <class Format>
void sum(const std::byte* const* sources, int count, std::byte* out, std::byte* echo, size_t bytes) {
  constexpr size_t one = sizeof(typename Format::Stored), four = 4 * one;
  size_t at = 0;
  for (; at + four <= bytes; at += four) sum_at<Format, 4>(sources, count, out, echo, at, four);
  for (; at + one <= bytes; at += one) sum_at<Format, 1>(sources, count, out, echo, at, one);
  if (at < bytes) sum_at<Format, 1>(sources, count, out, echo, at, bytes - at);
}

}  // namespace

Sum sum_for(DType dtype) {
  const bool integer = dtype.code == DType::kInt || dtype.code == DType::kUInt;
  if (integer && dtype.bits == 8) return sum<Plain<uint8_t>>;
  if (integer && dtype.bits == 16) return sum<Plain<uint16_t>>;
  if (integer && dtype.bits == 32) return sum<Plain<uint32_t>>;
  if (integer && dtype.bits == 64) return sum<Plain<uint64_t>>;
  if (dtype.code == DType::kBFloat && dtype.bits == 16) return sum<BFloat16>;
  if (dtype.code == DType::kFloat && dtype.bits == 16) return sum<Float16>;
  if (dtype.code == DType::kFloat && dtype.bits == 32) return sum<Plain<float>>;
  if (dtype.code == DType::kFloat && dtype.bits == 64) return sum<Plain<double>>;
  return nullptr;
}

}  // namespace paddle_comm::ISA
