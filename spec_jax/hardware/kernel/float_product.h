// The product of some rows with one panel of float32, bfloat16 or float16 weights, in float32.
#pragma once

#include <algorithm>
#include <type_traits>

#include "panel.h"
#include "simd.h"

namespace spec_jax {

constexpr int kChunk = 64;  // Depth of the piece of a panel that stays in the L1 cache.
// Widening weights takes the units that multiply, so from this many tiles on it is done only once.
// With fewer, memory would idle for longer than that saves.
constexpr int kTilesToWiden = 8;

// sums[kRows][kPanel] += x[kRows][kChunk] · weights[depth][kPanel]
template <int kRows, typename Weight>
void MultiplyTile(const float* x, const Weight* weights, int depth, float* sums, Prefetch ahead) {
  constexpr int kVectors = TileVectors(kRows), kColumns = kVectors * kLanes;
  const int stride = ahead.stride / (kPanel / kColumns);
  for (int column = 0; column < kPanel; column += kColumns) {
    Floats tile[kRows][kVectors];
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        tile[r][v] = Load(sums + r * kPanel + column + v * kLanes);
      }
    }
    _Pragma("GCC unroll 8") for (int k = 0; k < depth; ++k, ahead.address += stride) {
      UNROLL for (int line = 0; line < int(kColumns * sizeof(Weight)); line += 64) {
        if (!line || line < stride) __builtin_prefetch((const void*)(ahead.address + line));
      }
      Floats w[kVectors];
      UNROLL for (int v = 0; v < kVectors; v += 2) {
        LoadPair(weights + k * kPanel + column + v * kLanes, w + v);
      }
      UNROLL for (int r = 0; r < kRows; ++r) {
        const Floats value = Splat(x[r * kChunk + k]);
        UNROLL for (int v = 0; v < kVectors; ++v) tile[r][v] = MultiplyAdd(value, w[v], tile[r][v]);
      }
    }
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        Store(sums + r * kPanel + column + v * kLanes, tile[r][v]);
      }
    }
  }
}

// sums[rows][kPanel] += x[rows][kChunk] · chunk[depth][kPanel], in tiles of about equal size.
template <typename Weight>
void MultiplyChunk(const float* x, int rows, const Weight* chunk, int depth, float* sums,
                   Prefetch ahead, RowPrefetcher& outputs) {
  static constexpr decltype(&MultiplyTile<1, Weight>) kTiles[kTileRows] = {
      MultiplyTile<1>, MultiplyTile<2>, MultiplyTile<3>,
      MultiplyTile<4>, MultiplyTile<5>, MultiplyTile<6>};
  const int tiles = CeilDiv(rows, kTileRows);
  for (int tile = 0, row = 0; tile < tiles; ++tile, ahead.address += ahead.stride * kChunk) {
    const int count = rows / tiles + (tile < rows % tiles);
    outputs.Step();
    kTiles[count - 1](x + row * kChunk, chunk, depth, sums + row * kPanel, ahead);
    row += count;
  }
}

// For bfloat16, LoadPair parted the even columns from the odd ones.
template <typename Weight>
INLINE void RestoreOrder(float* sums, int rows) {
  if constexpr (std::is_same_v<Weight, BFloat16>) {
    constexpr auto lanes = std::make_integer_sequence<int, kLanes>();
    for (float* pair = sums; pair < sums + rows * kPanel; pair += 2 * kLanes) {
      const Floats even = Load(pair), odd = Load(pair + kLanes);
      Store(pair, Interleave<0>(even, odd, lanes));
      Store(pair + kLanes, Interleave<1>(even, odd, lanes));
    }
  }
}

// sums[rows][kPanel] = x[depth / kChunk][rows][kChunk] · panel[depth][kPanel]
template <typename Weight>
void MultiplyPanel(const float* x, int rows, int64_t depth, const Weight* panel, float* sums,
                   RowPrefetcher outputs) {
  constexpr int kChunkBytes = kChunk * kPanel * sizeof(Weight);
  const int tiles = CeilDiv(rows, kTileRows);
  // Later passes reread a chunk from the cache, and memory must not idle meanwhile: all the
  // passes fetch the next chunk between them.
  const bool one_pass = tiles == 1 && TileVectors(rows) * kLanes == kPanel;
  const int lead = one_pass ? kPrefetchBytes : kChunkBytes;
  const int stride = CeilDiv(kPanel * sizeof(Weight), tiles);
  outputs.SpreadOver(tiles * CeilDiv(depth, kChunk));
  std::fill_n(sums, rows * kPanel, 0.f);
  for (int64_t k = 0; k < depth; k += kChunk) {
    const Weight* chunk = panel + k * kPanel;
    const Prefetch ahead{reinterpret_cast<uintptr_t>(chunk) + lead, stride};
    const int count = std::min<int64_t>(kChunk, depth - k);
    if (sizeof(Weight) == sizeof(float) || tiles < kTilesToWiden) {
      MultiplyChunk(x + k * rows, rows, chunk, count, sums, ahead, outputs);
      continue;
    }
    Floats wide[kChunk * kPanel / kLanes];
    for (int v = 0; v < count * kPanel / kLanes; v += 2) LoadPair(chunk + v * kLanes, wide + v);
    const float* widened = reinterpret_cast<const float*>(wide);
    MultiplyChunk(x + k * rows, rows, widened, count, sums, ahead, outputs);
  }
  RestoreOrder<Weight>(sums, rows);
}

}  // namespace spec_jax
