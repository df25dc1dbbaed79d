// Float vectors of the widest kind that the build's processor has.
#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

namespace spec_jax {

// kSums is how many running sums fit in registers beside their operands.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kSums = 24;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kSums = 12;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kSums = 24;
#else
constexpr int kLanes = 4, kSums = 12;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
// With memcpy in its place, GCC moves a tile's sums through the stack.
typedef float LooseFloats __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

struct BFloat16 {
  uint16_t bits;
};

struct Float16 {
  uint16_t bits;
};

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <typename Vector>
INLINE Vector Read(const void* from) {
  Vector value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

INLINE Floats Splat(float value) { return value - Floats{}; }
INLINE Ints Splat(int32_t value) { return value - Ints{}; }
INLINE Floats Load(const float* from) { return *(const LooseFloats*)from; }
INLINE void Store(float* to, Floats value) { *(LooseFloats*)to = value; }

// The first `count` lanes, the others zero.
INLINE Floats Load(const float* from, int64_t count) {
  if (count >= kLanes) return Load(from);
  Floats value = {};
  std::memcpy(&value, from, count * sizeof(float));
  return value;
}

INLINE void Store(float* to, Floats value, int64_t count) {
  if (count >= kLanes) return Store(to, value);
  std::memcpy(to, &value, count * sizeof(float));
}

// GCC widens generic vectors by halves, hence the intrinsics.
INLINE Floats Load(const int8_t* from) {
#if defined(__AVX512F__)
  Ints wide = (Ints)_mm512_cvtepi8_epi32(Read<__m128i>(from));
#elif defined(__AVX2__)
  Ints wide = (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from));
#else
  using Bytes = int8_t __attribute__((vector_size(kLanes)));
  Ints wide = __builtin_convertvector(Read<Bytes>(from), Ints);
#endif
  return __builtin_convertvector(wide, Floats);
}

INLINE Floats Load(const BFloat16* from) {
#if defined(__AVX512F__)
  const Words wide = (Words)_mm512_cvtepu16_epi32(Read<__m256i>(from));
#elif defined(__AVX2__)
  const Words wide = (Words)_mm256_cvtepu16_epi32(Read<__m128i>(from));
#else
  using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
  const Words wide = __builtin_convertvector(Read<Halves>(from), Words);
#endif
  return (Floats)(wide << 16);
}

INLINE Floats Load(const BFloat16* from, int64_t count) {
  if (count >= kLanes) return Load(from);
  BFloat16 padded[kLanes] = {};
  std::memcpy(padded, from, count * sizeof(BFloat16));
  return Load(padded);
}

// Weights are finite, so the plain form has no case for infinity or NaN.
INLINE Floats Load(const Float16* from) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(Read<__m256i>(from));
#elif defined(__AVX2__) && defined(__F16C__)
  return _mm256_cvtph_ps(Read<__m128i>(from));
#elif defined(__aarch64__)
  return vcvt_f32_f16(Read<float16x4_t>(from));
#else
  using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
  const Ints bits = __builtin_convertvector(Read<Halves>(from), Ints), size = bits & 0x7fff;
  const Floats normal = (Floats)((size << 13) + ((127 - 15) << 23));
  const Floats subnormal = __builtin_convertvector(size, Floats) * 0x1p-24f;
  return (Floats)((Words)(size < 0x400 ? subnormal : normal) | (Words)(bits & 0x8000) << 16);
#endif
}

// Two vectors' worth of weights, as floats.
template <typename Weight>
INLINE void LoadPair(const Weight* from, Floats* to) {
  to[0] = Load(from), to[1] = Load(from + kLanes);
}

// A bfloat16 is the upper half of a float, so a shift and a mask widen the even and the odd ones
// of a whole vector, in half the operations that keeping their order would take.
INLINE void LoadPair(const BFloat16* from, Floats* to) {
  static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
  const Words both = (Words)Load(reinterpret_cast<const float*>(from));
  to[0] = (Floats)(both << 16), to[1] = (Floats)(both & 0xffff0000);
}

// a * b + c. Fused by hand, with contraction off: left to choose, a compiler fuses in some
// loops and not in others, and a row's result would depend on how many rows came with it.
INLINE Floats MultiplyAdd(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__) && defined(__FMA__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// The even (kFirst = 0) or odd (1) lanes of a, then those of b.
template <int kFirst, int... kLane>
INLINE Floats Alternate(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (2 * kLane + kFirst)...);
#else
  return __builtin_shuffle(a, b, Ints{(2 * kLane + kFirst)...});
#endif
}

// The inverse: lanes from the first (kHalf = 0) or second (1) halves of `even` and `odd` in turn.
template <int kHalf, int... kLane>
INLINE Floats Interleave(Floats even, Floats odd, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(even, odd, (kLane % 2 * kLanes + (kHalf * kLanes + kLane) / 2)...);
#else
  return __builtin_shuffle(even, odd, Ints{(kLane % 2 * kLanes + (kHalf * kLanes + kLane) / 2)...});
#endif
}

INLINE Floats AddPairs(Floats a, Floats b) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>();
  return Alternate<0>(a, b, lanes) + Alternate<1>(a, b, lanes);
}

// Lane i of the result is the sum of vectors[i], added in the same order for every i.
template <int kCount = kLanes>
INLINE Floats SumEach(const Floats* vectors) {
  if constexpr (kCount == 1) {
    return vectors[0];
  } else {
    return AddPairs(SumEach<kCount / 2>(vectors), SumEach<kCount / 2>(vectors + kCount / 2));
  }
}

INLINE float Sum(Floats value) {
  for (int left = kLanes; left > 1; left /= 2) value = AddPairs(value, value);
  return value[0];
}

// Each lane changes places with the one that is kApart away, which must be a power of two.
template <int kApart, int... kLane>
INLINE Ints SwapLanes(Ints a, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, a, (kLane ^ kApart)...);
#else
  return __builtin_shuffle(a, Ints{(kLane ^ kApart)...});
#endif
}

template <int kApart>
INLINE Ints SwapLanes(Ints a) {
  return SwapLanes<kApart>(a, std::make_integer_sequence<int, kLanes>());
}

// Combines all the lanes into one number.
template <int kApart = kLanes / 2, typename Combine>
INLINE int32_t Reduce(Ints a, const Combine& combine) {
  if constexpr (kApart == 0) {
    return a[0];
  } else {
    return Reduce<kApart / 2>(combine(a, SwapLanes<kApart>(a)), combine);
  }
}

// Bit i of the result says whether lane i is nonzero.
INLINE uint32_t NonzeroLanes(Ints a) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask((__m512i)a, (__m512i)a);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)(a != 0));
#else
  return Reduce((a != 0) & Ints{1, 2, 4, 8}, [](Ints a, Ints b) { return a | b; });
#endif
}

constexpr int32_t kAllButSign = 0x7fffffff;
constexpr float kRounder = 12582912.f;  // 1.5 * 2^23: adding it leaves only the integer part.

// To the nearest integer, and from a tie to the even one. The magnitudes must be below 2^22.
INLINE Ints Round(Floats x) { return (Ints)(x + kRounder) - (Ints)Splat(kRounder); }

// The values must fit in int8. GCC would narrow AVX2's vectors a lane at a time.
INLINE void StoreBytes(int8_t* to, Ints values) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m256i all = (__m256i)values;
  const __m128i shorts =
      _mm_packs_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1));
  const __m128i bytes = _mm_packs_epi16(shorts, shorts);
#else
  using Bytes = int8_t __attribute__((vector_size(kLanes)));
  const Bytes bytes = __builtin_convertvector(values, Bytes);
#endif
  std::memcpy(to, &bytes, kLanes);
}

// e^x to about one unit in the last place; exactly 0 below -87, and NaN for NaN.
INLINE Floats Exp(Floats x) {
  const Ints underflows = x < -87.f;
  x = x > 88.f ? Splat(88.f) : x;
  const Floats shifted = MultiplyAdd(x, Splat(1.44269504f), Splat(kRounder));
  const Floats exponent = shifted - kRounder;
  Floats rest = MultiplyAdd(exponent, Splat(-0.693359375f), x);  // ln 2, in two parts.
  rest = MultiplyAdd(exponent, Splat(2.12194440e-4f), rest);
  Floats series = Splat(1.f / 5040);
  UNROLL for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f}) {
    series = MultiplyAdd(series, rest, Splat(term));
  }
  const Floats power = (Floats)(((Words)shifted + 127) << 23);
  return underflows ? Floats{} : series * power;
}

}  // namespace spec_jax
