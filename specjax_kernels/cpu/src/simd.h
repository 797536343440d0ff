// A thin vector type, which holds all that differs between the instruction sets.
//
// Each instruction set provides kLanes, the floats in a vector; the size of a register tile, kTokens x
// kColumns vectors; the functions fma, load_half, to_halves, widen_bytes and lookup (of bytes in a 16-byte
// table); and Dot. Dot multiplies groups of four weight bytes, which are stored with an offset of 128, by
// four signed activation bytes.
#pragma once

#include <cstdint>
#include <cstring>

// avx512bw is for CPUs without VNNI, and avx512bf16 for those that also have dot products of bfloat16.
#if defined(SPECJAX_avx512) || defined(SPECJAX_avx512bw) || defined(SPECJAX_avx512bf16)
#define SPECJAX_WIDE
#endif

#if defined(SPECJAX_WIDE) || defined(SPECJAX_avx2)
#include <immintrin.h>
#elif defined(SPECJAX_neon)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))  // For a loop that needs all the registers to itself.
#define UNROLL _Pragma("GCC unroll 16")

namespace specjax {
namespace {  // Internal linkage, so that the linker never mixes code of two instruction sets.

#if defined(SPECJAX_WIDE)
constexpr int kLanes = 16, kTokens = 6, kColumns = 4;
#elif defined(SPECJAX_avx2)
constexpr int kLanes = 8, kTokens = 4, kColumns = 2;
#elif defined(SPECJAX_neon)
constexpr int kLanes = 4, kTokens = 4, kColumns = 4;
#else
constexpr int kLanes = 4, kTokens = 2, kColumns = 4;
#endif

using F = float __attribute__((vector_size(4 * kLanes)));
using I = int32_t __attribute__((vector_size(4 * kLanes)));
using U = uint32_t __attribute__((vector_size(4 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));
using LaneBytes = uint8_t __attribute__((vector_size(kLanes)));
using Half = uint16_t;
using Halves = Half __attribute__((vector_size(2 * kLanes)));

template <class V>
INLINE V load(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
INLINE void store(void* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

INLINE F splat(float x) { return x - F{}; }
INLINE I splat(int32_t x) { return x - I{}; }
INLINE F to_float(I x) { return __builtin_convertvector(x, F); }

#if defined(SPECJAX_WIDE)

INLINE F fma(F a, F b, F c) { return _mm512_fmadd_ps(a, b, c); }
INLINE F load_half(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
INLINE Halves to_halves(F x) { return (Halves)_mm512_cvtps_ph(x, 0); }
INLINE U widen_bytes(const void* from) { return (U)_mm512_cvtepu8_epi32(load<__m128i>(from)); }
INLINE U lookup(const uint8_t* table, U index) {
  return (U)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), (__m512i)index);
}
#if defined(SPECJAX_avx512bw)
INLINE F neighbour(F x) { return _mm512_permute_ps(x, 0xb1); }  // As for AVX2, below.
#elif defined(SPECJAX_avx512bf16)
// These round to bfloat16. to_pairs puts one vector after the other, and interleave pairs them lane by lane.
INLINE Halves to_bfloat16(F x) { return (Halves)_mm512_cvtneps_pbh(x); }
INLINE U to_pairs(F first, F second) { return (U)_mm512_cvtne2ps_pbh(second, first); }
INLINE U interleave(F first, F second) {
  constexpr U kLane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return (U)_mm512_permutexvar_epi16((__m512i)(kLane | (kLane + 16) << 16), (__m512i)to_pairs(first, second));
}
INLINE F dot_pairs(F sum, U a, U b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
#endif
struct Dot {
  static constexpr bool kKeepsOffset = true;
  U weights;
  static INLINE Dot of(U stored) { return {stored}; }
  INLINE I add(I sum, I x) const {
    // Intrinsics make GCC 12 copy and spill the accumulators.
#if defined(SPECJAX_avx512bw)
    I pairs;
    asm("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
        : "+v"(sum), "=&v"(pairs)
        : "v"(weights), "v"(x), "v"(splat(0x10001)));
#else
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(x));
#endif
    return sum;
  }
};

#elif defined(SPECJAX_avx2)

INLINE F fma(F a, F b, F c) { return _mm256_fmadd_ps(a, b, c); }
INLINE F load_half(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
INLINE Halves to_halves(F x) { return (Halves)_mm256_cvtps_ph(x, 0); }
INLINE U widen_bytes(const void* from) { return (U)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))); }
INLINE U lookup(const uint8_t* table, U index) {
  return (U)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), (__m256i)index);
}
// maddubs adds neighbouring products in 16 bits. That cannot overflow as long as the magnitude of the two
// activations' sum is at most 128. The choice of the activations' scale therefore also looks at x +
// neighbour(x).
INLINE F neighbour(F x) { return _mm256_permute_ps(x, 0xb1); }
struct Dot {
  static constexpr bool kKeepsOffset = true;
  U weights;
  static INLINE Dot of(U stored) { return {stored}; }
  INLINE I add(I sum, I x) const {
    const auto pairs = _mm256_maddubs_epi16((__m256i)weights, (__m256i)x);
    sum += (I)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
    asm("" : "+x"(sum));  // Keeps the compiler from regrouping the sum, which spills.
    return sum;
  }
};

#elif defined(SPECJAX_neon)

INLINE F fma(F a, F b, F c) { return (F)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b); }
INLINE F load_half(const void* from) { return (F)vcvt_f32_f16(load<float16x4_t>(from)); }
INLINE Halves to_halves(F x) { return (Halves)vcvt_f16_f32((float32x4_t)x); }
INLINE U widen_bytes(const void* from) { return __builtin_convertvector(load<LaneBytes>(from), U); }
INLINE U lookup(const uint8_t* table, U index) { return (U)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)index); }
struct Dot {
  static constexpr bool kKeepsOffset = false;
  int8x16_t weights;
  static INLINE Dot of(U stored) { return {(int8x16_t)(stored ^ 0x80808080u)}; }
  INLINE I add(I sum, I x) const { return (I)vdotq_s32((int32x4_t)sum, weights, (int8x16_t)x); }
};

#else

INLINE F fma(F a, F b, F c) { return a * b + c; }
// This handles finite values only. The multiplication corrects the exponent's bias.
INLINE F load_half(const void* from) {
  const U bits = __builtin_convertvector(load<Halves>(from), U);
  const I fraction = (I)(bits & 0x7fff);
  // XLA runs kernels with subnormals flushed to zero, so subnormals are converted through integers.
  const F size = fraction < 0x400 ? to_float(fraction) * 0x1p-24f : (F)(fraction << 13) * 0x1p112f;
  return (F)((U)size | (bits & 0x8000) << 16);
}
INLINE Half to_half(float x) {
  const float size = __builtin_fabsf(x);
  const uint32_t bits = load<uint32_t>(&size), sign = load<uint32_t>(&x) >> 16 & 0x8000;
  if (size < 0x1p-14f) return sign | static_cast<uint32_t>(__builtin_rintf(size * 0x1p24f));
  return sign | (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
}
INLINE Halves to_halves(F x) { return Halves{to_half(x[0]), to_half(x[1]), to_half(x[2]), to_half(x[3])}; }
INLINE U widen_bytes(const void* from) { return __builtin_convertvector(load<LaneBytes>(from), U); }
INLINE U lookup(const uint8_t* table, U index) {
  Bytes found{};
  for (int i = 0; i < 4 * kLanes; ++i) found[i] = table[((Bytes)index)[i]];
  return (U)found;
}
struct Dot {
  static constexpr bool kKeepsOffset = false;
  F weights[4];  // Float products of bytes are exact, and baseline x86 has no 32-bit multiply.
  static INLINE F byte(U x, int i) { return to_float((I)(x << (24 - 8 * i)) >> 24); }
  static INLINE Dot of(U stored) {
    const U w = stored ^ 0x80808080u;
    return {{byte(w, 0), byte(w, 1), byte(w, 2), byte(w, 3)}};
  }
  INLINE I add(I sum, I x) const {
    F products{};
    UNROLL for (int i = 0; i < 4; ++i) products += weights[i] * byte((U)x, i);
    return sum + __builtin_convertvector(products, I);
  }
};

#endif

#if !defined(SPECJAX_avx2) && !defined(SPECJAX_avx512bw)
INLINE F neighbour(F) { return F{}; }
#endif

}  // namespace
}  // namespace specjax
