// The product of some rows with one panel of int8 weights, in integers.
//
// Each row is rounded to int8 too, a group of inputs at a time. A group has its own scale, so an
// outlier coarsens only its own group. A group's sum is an exact integer, and the groups' scaled
// sums are added in order. So the bits depend on no other row, and on no instruction set.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "panel.h"
#include "simd.h"

namespace spec_jax {

constexpr int kGroup = 64;
constexpr int kChunkGroups = 2;  // Those of the piece of a panel that stays in the L1 cache.
// x86 multiplies unsigned bytes by signed ones. So a weight is stored with this added to it.
constexpr int kWeightOffset = 128;
// A group's sum needs at most 19 bits. With a scale of 5, their product is exact in float32, so it
// makes no difference whether a processor fuses the multiplication with the addition after it.
constexpr int kScaleBits = 5;

using Quad = uint32_t;  // Four consecutive weights of one column.

struct Group {
  int8_t values[kGroup];
  int32_t start;  // What its sums begin at, to cancel kWeightOffset.
  float scale;
};

// AddDots gives `sums` plus, in each lane, the dot product of four unsigned bytes of `weights` with
// four signed bytes of `x`. Without VNNI, pairs of products are first added in 16 bits. That cannot
// overflow, because RoundGroup keeps the magnitudes of a pair of inputs within 128 together.
// kIntegerSums is how many running sums fit in registers beside what AddDots needs.
#if defined(__AVX512VNNI__)
constexpr int kIntegerSums = 24;
INLINE Ints AddDots(Ints sums, Ints weights, Ints x) {
  return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, (__m512i)x);
}
#elif defined(__AVX512BW__)
constexpr int kIntegerSums = 24;
INLINE Ints AddDots(Ints sums, Ints weights, Ints x) {
  const __m512i pairs = _mm512_maddubs_epi16((__m512i)weights, (__m512i)x);
  return sums + (Ints)_mm512_madd_epi16(pairs, _mm512_set1_epi16(1));
}
#elif defined(__AVXVNNI__) && !defined(__AVX512F__)
constexpr int kIntegerSums = 12;
INLINE Ints AddDots(Ints sums, Ints weights, Ints x) {
  return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)weights, (__m256i)x);
}
#elif defined(__AVX2__) && !defined(__AVX512F__)
constexpr int kIntegerSums = 10;
INLINE Ints AddDots(Ints sums, Ints weights, Ints x) {
  const __m256i pairs = _mm256_maddubs_epi16((__m256i)weights, (__m256i)x);
  return sums + (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
}
#else
constexpr int kIntegerSums = kSums / 2;
INLINE Ints AddDots(Ints sums, Ints weights, Ints x) {
  using Shorts = int16_t __attribute__((vector_size(sizeof(Ints))));
  using Bits = uint16_t __attribute__((vector_size(sizeof(Ints))));
  const Shorts even = (Shorts)((Bits)weights & 0xff) * ((Shorts)((Bits)x << 8) >> 8);
  const Shorts odd = (Shorts)((Bits)weights >> 8) * ((Shorts)x >> 8);
  const Ints pairs = (Ints)(even + odd);
  return sums + ((Ints)((Words)pairs << 16) >> 16) + (pairs >> 16);
}
#endif
constexpr int kIntegerTileRows = std::min(kTileRows, kIntegerSums / 2);

INLINE Ints LoadQuads(const Quad* from) { return (Ints)Load(reinterpret_cast<const float*>(from)); }

// Rounds the first kGroup of `count` inputs. One that is infinite or NaN makes the scale NaN, and
// so all the row's outputs.
INLINE void RoundGroup(const float* values, int64_t count, Group& group) {
  float padded[kGroup];
  if (count < kGroup) {
    std::fill(std::copy_n(values, count, padded), padded + kGroup, 0.f);
    values = padded;
  }
  constexpr int kVectors = kGroup / kLanes, kInfinity = 0x7f800000;
  // Magnitudes are compared as integers, among which NaN is the largest.
  const auto larger = [](Ints a, Ints b) { return a > b ? a : b; };
  Ints peaks = {};
  UNROLL for (int v = 0; v < kVectors; ++v) {
    const Floats sizes = (Floats)((Ints)Load(values + v * kLanes) & kAllButSign);
    peaks = larger(peaks, (Ints)(sizes + (Floats)SwapLanes<1>((Ints)sizes)) & kAllButSign);
  }
  const int32_t peak = Reduce(peaks, larger);
  if (peak >= kInfinity) {
    group = {{}, 0, std::numeric_limits<float>::quiet_NaN()};
    return;
  }
  // The largest pair comes to at most 127, and so to at most 128 once both are rounded.
  const float least = std::max(Read<float>(&peak) / 127, std::numeric_limits<float>::min());
  constexpr int32_t kDropped = (1 << (24 - kScaleBits)) - 1;
  const int32_t rounded_up = (Read<int32_t>(&least) + kDropped) & ~kDropped;
  group.scale = Read<float>(&rounded_up);
  const float inverse = 1 / group.scale;
  Ints total = {};
  UNROLL for (int v = 0; v < kVectors; ++v) {
    const Ints whole = Round(Load(values + v * kLanes) * inverse);
    StoreBytes(group.values + v * kLanes, whole);
    total += whole;
  }
  group.start = -kWeightOffset * Reduce(total, [](Ints a, Ints b) { return a + b; });
}

// The room that a row takes among the groups that MultiplyPanel reads.
constexpr int64_t GroupsInRow(int64_t depth) {
  return CeilDiv(depth, kChunkGroups * kGroup) * kChunkGroups;
}

// Rounds one row, to where MultiplyPanel reads it as one of `count`.
inline void RoundRow(const float* values, int64_t depth, int count, Group* groups) {
  for (int64_t g = 0; g * kGroup < depth; ++g) {
    Group& group = groups[(g - g % kChunkGroups) * count + g % kChunkGroups];
    RoundGroup(values + g * kGroup, depth - g * kGroup, group);
  }
}

// sums[kRows][kPanel] = before[kRows][kPanel] + x[kRows][kChunkGroups] · weights[quads][kPanel]
template <int kRows>
void MultiplyIntegerTile(const Group* x, const Quad* weights, int quads, const float* before,
                         float* sums, Prefetch ahead) {
  constexpr int kVectors = TileVectors(kRows, kIntegerSums), kColumns = kVectors * kLanes;
  const int stride = ahead.stride / (kPanel / kColumns);
  for (; quads > 0; quads -= kGroup / 4, weights += kGroup / 4 * kPanel, ++x, before = sums) {
    const int steps = std::min(quads, kGroup / 4);
    for (int column = 0; column < kPanel; column += kColumns) {
      Ints tile[kRows][kVectors];
      UNROLL for (int r = 0; r < kRows; ++r) {
        UNROLL for (int v = 0; v < kVectors; ++v) tile[r][v] = Splat(x[r * kChunkGroups].start);
      }
      for (int k = 0; k < steps; ++k, ahead.address += stride) {
        UNROLL for (int line = 0; line < int(kColumns * sizeof(Quad)); line += 64) {
          if (!line || line < stride) __builtin_prefetch((const void*)(ahead.address + line));
        }
        Ints w[kVectors];
        UNROLL for (int v = 0; v < kVectors; ++v) {
          w[v] = LoadQuads(weights + k * kPanel + column + v * kLanes);
        }
        UNROLL for (int r = 0; r < kRows; ++r) {
          const Ints four = Splat(Read<int32_t>(x[r * kChunkGroups].values + 4 * k));
          UNROLL for (int v = 0; v < kVectors; ++v) tile[r][v] = AddDots(tile[r][v], w[v], four);
        }
      }
      UNROLL for (int r = 0; r < kRows; ++r) {
        const Floats scale = Splat(x[r * kChunkGroups].scale);
        UNROLL for (int v = 0; v < kVectors; ++v) {
          const int at = r * kPanel + column + v * kLanes;
          const Floats dots = __builtin_convertvector(tile[r][v], Floats);
          Store(sums + at, MultiplyAdd(dots, scale, Load(before + at)));
        }
      }
    }
  }
}

// sums[rows][kPanel] = x[chunks][rows][kChunkGroups] · panel[depth / 4][kPanel]
inline void MultiplyPanel(const Group* x, int rows, int64_t depth, const Quad* panel, float* sums,
                          RowPrefetcher outputs = {}) {
  static constexpr decltype(&MultiplyIntegerTile<1>) kTiles[kTileRows] = {
      MultiplyIntegerTile<1>, MultiplyIntegerTile<2>, MultiplyIntegerTile<3>,
      MultiplyIntegerTile<4>, MultiplyIntegerTile<5>, MultiplyIntegerTile<6>};
  constexpr int kChunkQuads = kChunkGroups * kGroup / 4, kStepBytes = kPanel * sizeof(Quad);
  const int tiles = CeilDiv(rows, kIntegerTileRows);
  // As for floats, the tiles fetch the next chunk between them.
  const int lead = tiles == 1 ? kPrefetchBytes : kChunkQuads * kStepBytes;
  const int stride = CeilDiv(kStepBytes, tiles);
  outputs.SpreadOver(tiles * CeilDiv(depth, 4 * kChunkQuads));
  alignas(64) static constexpr float kZeros[kTileRows * kPanel] = {};
  for (int64_t first = 0; first < CeilDiv(depth, 4); first += kChunkQuads) {
    const int quads = std::min<int64_t>(CeilDiv(depth, 4) - first, kChunkQuads);
    Prefetch ahead{reinterpret_cast<uintptr_t>(panel) + lead, stride};
    for (int tile = 0, row = 0; tile < tiles; ++tile, ahead.address += stride * quads) {
      const int count = rows / tiles + (tile < rows % tiles);
      float* own = sums + row * kPanel;
      outputs.Step();
      kTiles[count - 1](x, panel, quads, first ? own : kZeros, own, ahead);
      row += count, x += count * kChunkGroups;
    }
    panel += quads * kPanel;
  }
}

}  // namespace spec_jax
