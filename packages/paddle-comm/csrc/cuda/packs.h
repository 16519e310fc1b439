// Moves 16 bytes at a time between a tensor and registers, and reads them as numbers.
#pragma once

#include "layout.h"

namespace paddle_comm::gpu {

// A range of a caller's tensor, accessed as packs. The start need only be aligned to the dtype. A
// short last pack is read as if zeros followed it.
struct Span {
  char* start;
  uint32_t bytes;

  DEVICE_INLINE uint32_t packs() const { return ceil_div(bytes, kPackBytes); }

  DEVICE_INLINE Pack load(uint32_t index) const {
    if (is_full_and_aligned(index)) return reinterpret_cast<const Pack*>(start)[index];
    Pack pack{};
#pragma unroll
    for (uint32_t i = 0; i < 8; ++i) {
      if (has_half(index, i)) pack.words[i / 2] |= uint32_t{*half(index, i)} << i % 2 * 16;
    }
    return pack;
  }

  DEVICE_INLINE void store(uint32_t index, const Pack pack) const {
    if (is_full_and_aligned(index)) {
      reinterpret_cast<Pack*>(start)[index] = pack;
      return;
    }
#pragma unroll
    for (uint32_t i = 0; i < 8; ++i) {
      if (has_half(index, i)) *half(index, i) = pack.words[i / 2] >> i % 2 * 16;
    }
  }

 private:
  DEVICE_INLINE bool is_full_and_aligned(uint32_t index) const {
    return reinterpret_cast<uintptr_t>(start) % kPackBytes == 0 && index < bytes / kPackBytes;
  }
  DEVICE_INLINE bool has_half(uint32_t index, uint32_t i) const {
    return index * 8 + i < bytes / 2;
  }
  DEVICE_INLINE uint16_t* half(uint32_t index, uint32_t i) const {
    return reinterpret_cast<uint16_t*>(start) + index * 8 + i;
  }
};

// A format turns the low kBits of a word into a float, and back, rounding to nearest even.
struct Float32 {
  static constexpr uint32_t kBits = 32;
  DEVICE_INLINE static float widen(uint32_t bits) { return __uint_as_float(bits); }
  DEVICE_INLINE static uint32_t narrow(float value) { return __float_as_uint(value); }
};

struct Float16 {
  static constexpr uint32_t kBits = 16;
  DEVICE_INLINE static float widen(uint32_t bits) { return __half2float(__ushort_as_half(bits)); }
  DEVICE_INLINE static uint32_t narrow(float value) {
    return __half_as_ushort(__float2half_rn(value));
  }
};

struct BFloat16 {
  static constexpr uint32_t kBits = 16;
  DEVICE_INLINE static float widen(uint32_t bits) { return __uint_as_float(bits << 16); }
  DEVICE_INLINE static uint32_t narrow(float value) {
    if (value != value) return 0x7fc0;  // a GPU's NaN is all ones, and would carry into the sign
    const uint32_t bits = __float_as_uint(value);
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

// A pack's numbers, as floats.
template <class Format>
struct FloatPack {
  static constexpr uint32_t kPerWord = 32 / Format::kBits, kCount = 4 * kPerWord;
  float values[kCount];

  DEVICE_INLINE explicit FloatPack(const Pack pack) {
#pragma unroll
    for (uint32_t i = 0; i < kCount; ++i) {
      values[i] = Format::widen(pack.words[i / kPerWord] >> i % kPerWord * Format::kBits);
    }
  }

  DEVICE_INLINE void add(const FloatPack& other) {
#pragma unroll
    for (uint32_t i = 0; i < kCount; ++i) values[i] += other.values[i];
  }

  DEVICE_INLINE Pack rounded() const {
    Pack pack{};
#pragma unroll
    for (uint32_t i = 0; i < kCount; ++i) {
      pack.words[i / kPerWord] |= Format::narrow(values[i]) << i % kPerWord * Format::kBits;
    }
    return pack;
  }
};

}  // namespace paddle_comm::gpu
