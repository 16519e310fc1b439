// Number formats as vectors. This folder is compiled once for each instruction set, into the
// namespace ISA.
//
// Call no inline function from outside this folder: the linker could give the whole program this
// copy of the function, with instructions that the processor lacks.
#pragma once

#include <cstdint>
#include <cstring>

#include "../kernels.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define INLINE [[gnu::always_inline]] inline

namespace paddle_comm::ISA {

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

// A format widens a Stored vector into kParts Wide vectors of Scalar, and narrows them back.
template <class T>
struct Plain {
  using Scalar = T;
  typedef T Stored __attribute__((vector_size(kWidth)));
  using Wide = Stored;
  static constexpr size_t kParts = 1, kElementBytes = sizeof(T);
  static Wide widen(Stored value, size_t) { return value; }
  static Stored narrow(const Wide* wide) { return *wide; }
};

// Each 32-bit lane holds two values. Splitting them by masks needs no shuffle.
struct BFloat16 {
  using Scalar = float;
  using Stored = Words;
  using Wide = Floats;
  static constexpr size_t kParts = 2, kElementBytes = 2;
  static Floats widen(Words bits, size_t part) {
    return (Floats)(part == 0 ? bits << 16 : bits & 0xffff0000);
  }

  // Rounds to nearest even. A NaN here has zeros in its low half, so it cannot carry.
#if defined(__AVX2__) && !defined(__AVX512F__)
  static Words narrow(const Floats* wide) {  // both parts at once, in 16-bit lanes
    using Halves = uint16_t __attribute__((vector_size(kWidth)));
    const Words even = (Words)wide[0], odd = (Words)wide[1];
    const auto high = (Halves)_mm256_blend_epi16((__m256i)(even >> 16), (__m256i)odd, 0xaa);
    const auto low = _mm256_blend_epi16((__m256i)even, (__m256i)(odd << 16), 0xaa);
    // The average's top bit is the carry of low + 0x7fff + (high & 1).
    const auto carry = (Halves)_mm256_avg_epu16(low, (__m256i)((high & 1) | 0x7ffe)) >> 15;
    return (Words)(high + carry);
  }
#else
  static Words narrow(const Floats* wide) {
    const auto round = [](Words bits) { return bits + 0x7fff + (bits >> 16 & 1); };
    return round((Words)wide[0]) >> 16 | (round((Words)wide[1]) & 0xffff0000);
  }
#endif
};

struct Float16 {
  using Scalar = float;
  using Stored = Shorts;
  using Wide = Floats;
  static constexpr size_t kParts = 1, kElementBytes = 2;
#if defined(__AVX512F__)
  static Floats widen(Shorts bits, size_t) { return _mm512_maskz_cvtph_ps(-1, (__m256i)bits); }
  static Shorts narrow(const Floats* wide) { return (Shorts)_mm512_maskz_cvtps_ph(-1, *wide, 0); }
#elif defined(__AVX2__)
  static Floats widen(Shorts bits, size_t) { return _mm256_cvtph_ps((__m128i)bits); }
  static Shorts narrow(const Floats* wide) { return (Shorts)_mm256_cvtps_ph(*wide, 0); }
#else
  static constexpr uint32_t kRebias = (127 - 15) << 23;

  static Floats widen(Shorts half, size_t) {
    const Words bits = __builtin_convertvector(half, Words), size = bits & 0x7fff;
    const Words normal = (size << 13) + kRebias;
    const Words subnormal = (Words)(__builtin_convertvector((Ints)size, Floats) * 0x1p-24f);
    const Words result = size < 0x0400 ? subnormal : size < 0x7c00 ? normal : normal + kRebias;
    return (Floats)(result | (bits & 0x8000) << 16);
  }

  static Shorts narrow(const Floats* wide) {
    const Words size = (Words)*wide & 0x7fffffff;
    const Words normal = (size - kRebias + 0xfff + (size >> 13 & 1)) >> 13;
    // At 0.5, a float's last place is worth one subnormal half, so the addition does the rounding.
    const Words subnormal = (Words)((Floats)size + 0.5f) - 0x3f000000;
    const Words beyond = 0x7c00 | ((Words)(size > 0x7f800000) & 0x0200);  // infinity or NaN
    const Words result = size < 0x38800000 ? subnormal : size < 0x47800000 ? normal : beyond;
    return __builtin_convertvector(result | ((Words)*wide >> 16 & 0x8000), Shorts);
  }
#endif
};

// GCC splits a memcpy of 32 bytes in two, and sends it through the stack.
template <class Vector>
struct [[gnu::packed, gnu::may_alias]] Unaligned {
  Vector value;
};

// `bytes` may stop short of a vector, which is then padded with zeros.
template <class Format>
INLINE typename Format::Stored load(const std::byte* from, size_t bytes) {
  using Stored = typename Format::Stored;
  if (bytes == sizeof(Stored)) return reinterpret_cast<const Unaligned<Stored>*>(from)->value;
  Stored value{};
  std::memcpy(&value, from, bytes);
  return value;
}

template <class Vector>
INLINE void store(std::byte* to, Vector value, size_t bytes) {
  if (bytes == sizeof value) reinterpret_cast<Unaligned<Vector>*>(to)->value = value;
  if (bytes != sizeof value) std::memcpy(to, &value, bytes);
}

// Returns Kernel::of<the dtype's format>, or null for a dtype that is not a float.
template <class Kernel>
auto for_float(DType dtype) -> decltype(&Kernel::template of<Float16>) {
  if (dtype.code == DType::kBFloat && dtype.bits == 16) return Kernel::template of<BFloat16>;
  if (dtype.code != DType::kFloat) return nullptr;
  if (dtype.bits == 16) return Kernel::template of<Float16>;
  if (dtype.bits == 32) return Kernel::template of<Plain<float>>;
  if (dtype.bits == 64) return Kernel::template of<Plain<double>>;
  return nullptr;
}

}  // namespace paddle_comm::ISA
