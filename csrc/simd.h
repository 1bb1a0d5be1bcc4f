// One vector type for every instruction set, on the compiler's vector extensions. Nearly all intrinsics are here.
#pragma once

#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "tensor.h"

#ifdef __AVX2__
// GCC 12 warns about the lanes that its own intrinsics leave undefined.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#define LASAR_INLINE [[gnu::always_inline]] inline
#define LASAR_LAMBDA __attribute__((always_inline))
#define LASAR_UNROLL _Pragma("GCC unroll 32")

namespace lasar::LASAR_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

#ifdef __AVX512BF16__
constexpr bool kHasBfloat16 = true;
#else
constexpr bool kHasBfloat16 = false;
#endif

constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <class T, int N = kLanes>
using Vector [[gnu::vector_size(N * sizeof(T))]] = T;
using Floats = Vector<float>;
using Ints = Vector<std::int32_t>;  // Also the result of a comparison.
using Words = Vector<std::uint32_t>;
using Shorts = Vector<std::uint16_t>;
using Doubles = Vector<double, kLanes / 2>;

template <class V = Floats, class T>
LASAR_INLINE V splat(T value) {
  return value - V{};
}

// ---- The lanes that a load or store touches: all of them, or the first `count` at the end of a row.

struct Whole {};
struct Part {
  int count;
};

// Calls `body(offset, lanes)` for each vector of a row of `size` elements.
template <int Step = kLanes, class Body>
LASAR_INLINE void for_vectors(Index size, const Body& body) {
  Index offset = 0;
  for (; offset + Step <= size; offset += Step) body(offset, Whole{});
  if (offset < size) body(offset, Part{int(size - offset)});
}

LASAR_INLINE Ints lane_numbers() {
  return
      []<int... I>(std::integer_sequence<int, I...>) { return Ints{I...}; }(std::make_integer_sequence<int, kLanes>{});
}

// `value` in the lanes, and `fill` past them.
template <class V>
LASAR_INLINE V only(Whole, V value, V = V{}) {
  return value;
}
template <class V>
LASAR_INLINE V only(Part part, V value, V fill = V{}) {
  return lane_numbers() < part.count ? value : fill;
}

// ---- Memory, without conversion. Lanes past a part read as zero.

constexpr std::uint64_t low_bits(unsigned count) { return count < 64 ? (1ull << count) - 1 : ~0ull; }

template <class V, class T>
LASAR_INLINE V read(const T* source, Whole = {}) {
  V value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

template <class V, class T>
LASAR_INLINE V read(const T* source, Part part) {
  const unsigned bytes = part.count * sizeof(T);
#if defined(__AVX512F__)
  if constexpr (sizeof(V) == 64) return V(_mm512_maskz_loadu_epi8(low_bits(bytes), source));
  if constexpr (sizeof(V) == 32) return V(_mm256_maskz_loadu_epi8(low_bits(bytes), source));
#elif defined(__AVX2__)
  if constexpr (sizeof(V) == 32 && sizeof(T) == 4)
    return V(_mm256_maskload_epi32(reinterpret_cast<const int*>(source), __m256i(lane_numbers() < part.count)));
#endif
  V value{};
  std::memcpy(&value, source, bytes);
  return value;
}

template <class V, class T>
LASAR_INLINE void write(T* target, V value, Whole = {}) {
  std::memcpy(target, &value, sizeof value);
}

template <class V, class T>
LASAR_INLINE void write(T* target, V value, Part part) {
  const unsigned bytes = part.count * sizeof(T);
#if defined(__AVX512F__)
  if constexpr (sizeof(V) == 64) return _mm512_mask_storeu_epi8(target, low_bits(bytes), __m512i(value));
  if constexpr (sizeof(V) == 32) return _mm256_mask_storeu_epi8(target, low_bits(bytes), __m256i(value));
#elif defined(__AVX2__)
  if constexpr (sizeof(V) == 32 && sizeof(T) == 4)
    return _mm256_maskstore_epi32(reinterpret_cast<int*>(target), __m256i(lane_numbers() < part.count), __m256i(value));
#endif
  std::memcpy(target, &value, bytes);
}

// ---- Conversions. All round to the nearest even and keep NaN and infinity.

LASAR_INLINE Words widen(Shorts shorts) {
#if defined(__AVX512F__)
  return Words(_mm512_cvtepu16_epi32(__m256i(shorts)));
#elif defined(__AVX2__)
  return Words(_mm256_cvtepu16_epi32(__m128i(shorts)));
#else
  return __builtin_convertvector(shorts, Words);
#endif
}

// The low bits of each word.
template <class T>
LASAR_INLINE Vector<T> narrow(Words words) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 1) return Vector<T>(_mm512_cvtepi32_epi8(__m512i(words)));
  else return Vector<T>(_mm512_cvtepi32_epi16(__m512i(words)));
#elif defined(__AVX2__)
  const __m256i low = __m256i(words & 0xffff);
  return Vector<T>(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
#else
  return __builtin_convertvector(words, Vector<T>);
#endif
}

LASAR_INLINE Floats from_float16(Shorts shorts) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(__m256i(shorts));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(__m128i(shorts));
#else
  const Words bits = widen(shorts), magnitude = bits & 0x7fff;
  const Words subnormal = Words(Floats(magnitude | 0x3f000000) - 0.5f);
  const Words normal = (magnitude << 13) + (magnitude >= 0x7c00 ? splat<Words>(224u << 23) : splat<Words>(112u << 23));
  return Floats((magnitude < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
#endif
}

LASAR_INLINE Shorts to_float16(Floats value) {
#if defined(__AVX512F__)
  return Shorts(_mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  return Shorts(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#else
  const Words magnitude = Words(value) & 0x7fffffff;
  const Words subnormal = Words(Floats(magnitude) + 0.5f) & 0x7ff;
  const Words normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const Words beyond = value != value ? splat<Words>(0x7e00u) : splat<Words>(0x7c00u);
  const Words bits = magnitude < 113u << 23 ? subnormal : magnitude < 143u << 23 ? normal : beyond;
  return narrow<std::uint16_t>(bits | (Words(value) >> 16 & 0x8000));
#endif
}

LASAR_INLINE Shorts to_bfloat16(Floats value) {
#ifdef __AVX512BF16__
  return Shorts(_mm512_cvtneps_pbh(value));
#else
  const Words bits = Words(value), rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return narrow<std::uint16_t>(value != value ? splat<Words>(0x7fc0u) : rounded);
#endif
}

LASAR_INLINE Floats from_bfloat16(Shorts shorts) { return Floats(widen(shorts) << 16); }

template <class T, class Lanes = Whole>
LASAR_INLINE Floats load(const T* source, Lanes lanes = {}) {
  if constexpr (std::is_same_v<T, float>) return read<Floats>(source, lanes);
  else if constexpr (std::is_same_v<T, Bfloat16>) return from_bfloat16(read<Shorts>(source, lanes));
  else return from_float16(read<Shorts>(source, lanes));
}

template <class T>
LASAR_INLINE auto round_to(Floats value) {
  if constexpr (std::is_same_v<T, float>) return value;
  else if constexpr (std::is_same_v<T, Bfloat16>) return to_bfloat16(value);
  else return to_float16(value);
}

template <class T, class Lanes = Whole>
LASAR_INLINE void store(T* target, Floats value, Lanes lanes = {}) {
  write(target, round_to<T>(value), lanes);
}

// ---- Arithmetic.

LASAR_INLINE Floats fma(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}
LASAR_INLINE Floats fma(float a, Floats b, Floats c) { return fma(splat(a), b, c); }

// Adds the products of both bfloat16 halves of each word. Only where `kHasBfloat16`.
#ifdef __AVX512BF16__
LASAR_INLINE Floats fma_pairs(Words a, Words b, Floats c) { return _mm512_dpbf16_ps(c, __m512bh(a), __m512bh(b)); }
#else
Floats fma_pairs(Words a, Words b, Floats c);
#endif

// Both pass over a NaN in `value`.
LASAR_INLINE Floats max(Floats value, Floats best) {
#if defined(__AVX512F__)
  return _mm512_max_ps(value, best);
#elif defined(__AVX2__)
  return _mm256_max_ps(value, best);
#else
  return value > best ? value : best;
#endif
}
LASAR_INLINE Floats min(Floats value, Floats best) { return -max(-value, -best); }

LASAR_INLINE Floats abs(Floats value) { return Floats(Words(value) & 0x7fffffff); }

// Adding this leaves the nearest integer in the low bits of a float.
constexpr float kRounder = 0x1.8p23f;

// e^x within 2 ulp for x < 88; 0 where it would be subnormal.
LASAR_INLINE Floats exp(Floats x) {
  const Floats shifted = fma(1.44269504f, x, splat(kRounder)), n = shifted - kRounder;
  const Floats r = fma(-1.42860677e-6f, n, fma(-0.693145752f, n, x));  // x − n·ln 2, with ln 2 in two parts
  Floats series = splat(1.38368283e-3f);
  LASAR_UNROLL
  for (float coefficient : {8.37481581e-3f, 4.16682251e-2f, 1.66664198e-1f, 4.99999911e-1f, 1.0f, 1.0f})
    series = fma(series, r, splat(coefficient));
  return x < -87.0f ? Floats{} : series * Floats((Words(shifted) + 127) << 23);
}

// ---- Across lanes.

// Lane i of the result is lane `Pick(i)` of `a` followed by `b`.
template <auto Pick, int Count = kLanes, class V>
LASAR_INLINE auto shuffle(V a, V b) {
  return [&]<int... I>(std::integer_sequence<int, I...>) LASAR_LAMBDA {
    return __builtin_shufflevector(a, b, Pick(I)...);
  }(std::make_integer_sequence<int, Count>{});
}

// The first or second half of a vector in float64.
template <int Half>
LASAR_INLINE Doubles to_doubles(Floats value) {
  const auto half = shuffle<[](int i) { return i + Half * kLanes / 2; }, kLanes / 2>(value, value);
#if defined(__AVX512F__)
  return _mm512_cvtps_pd(half);
#elif defined(__AVX2__)
  return _mm256_cvtps_pd(half);
#else
  return __builtin_convertvector(half, Doubles);
#endif
}

// Combines lanes that are a multiple of `Kept` apart, into the first `Kept`.
template <int Kept, int Distance = kLanes / 2, class V, class Combine>
LASAR_INLINE V fold(V value, const Combine& combine) {
  if constexpr (Distance < Kept) return value;
  else
    return fold<Kept, Distance / 2>(combine(value, shuffle<[](int i) { return i ^ Distance; }>(value, value)), combine);
}

template <class V>
LASAR_INLINE auto sum_of(V value) {
  return fold<1>(value, [](V a, V b) LASAR_LAMBDA { return a + b; })[0];
}
LASAR_INLINE float max_of(Floats value) {
  return fold<1>(value, [](Floats a, Floats b) LASAR_LAMBDA { return max(a, b); })[0];
}
LASAR_INLINE float min_of(Floats value) { return -max_of(-value); }

// The sums of four vectors, in the first four lanes, for little more than the price of one.
LASAR_INLINE Floats sums_of(Floats a, Floats b, Floats c, Floats d) {
  const auto zip = [](Floats u, Floats v) LASAR_LAMBDA {
    return shuffle<[](int i) { return i / 4 * 4 + i % 4 / 2 + i % 2 * kLanes; }>(u, v) +
           shuffle<[](int i) { return i / 4 * 4 + i % 4 / 2 + i % 2 * kLanes + 2; }>(u, v);
  };
  const Floats ab = zip(a, b), cd = zip(c, d);
  const Floats all = shuffle<[](int i) { return i / 4 * 4 + i % 2 + i % 4 / 2 * kLanes; }>(ab, cd) +
                     shuffle<[](int i) { return i / 4 * 4 + i % 2 + i % 4 / 2 * kLanes + 2; }>(ab, cd);
  return fold<4>(all, [](Floats u, Floats v) LASAR_LAMBDA { return u + v; });
}

LASAR_INLINE void transpose(Words (&rows)[kLanes]) {
  LASAR_UNROLL
  for (int round = 1; round < kLanes; round *= 2) {
    Words zipped[kLanes];
    LASAR_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) {
      zipped[2 * i] = shuffle<[](int j) { return j / 2 + j % 2 * kLanes; }>(rows[i], rows[i + kLanes / 2]);
      zipped[2 * i + 1] =
          shuffle<[](int j) { return (j + kLanes) / 2 + j % 2 * kLanes; }>(rows[i], rows[i + kLanes / 2]);
    }
    LASAR_UNROLL
    for (int i = 0; i < kLanes; ++i) rows[i] = zipped[i];
  }
}

// Bit i is set unless lane i of `value` is above `limit`: NaN sets it.
LASAR_INLINE unsigned not_above(Floats value, Floats limit) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(value, limit, _CMP_NGT_UQ);
#elif defined(__AVX2__)
  return _mm256_movemask_ps(_mm256_cmp_ps(value, limit, _CMP_NGT_UQ));
#else
  return sum_of(~(value > limit) & 1 << lane_numbers());
#endif
}

}  // namespace lasar::LASAR_ISA
