// How a matrix is laid out, and what its products have in common.
//
// A matrix is stored as panels of kPanel columns, each of which is read from start to end. Floats
// lie as [columns / kPanel][depth][kPanel]. int8 lies as [columns / kPanel][depth / 4][kPanel][4],
// since an integer dot product takes four bytes of one column.
#pragma once

#include <algorithm>

#include "simd.h"

namespace spec_jax {

constexpr int kPanel = 64;
constexpr int kTileRows = 6;  // The most rows whose sums stay in registers.
constexpr int kPrefetchBytes = 4096;

// The weights to request while one tile is computed: `stride` bytes for each step of its loop.
struct Prefetch {
  uintptr_t address;
  int stride;
};

// Requests the parts of the output and the residual that a panel's sums will meet. They lie a row
// apart, so the processor would not. Requested all at once, they would stall it.
struct RowPrefetcher {
  const float *output, *residual;  // At the panel's first column. The residual may be null.
  int64_t stride;
  const int64_t *rows, *end;
  int64_t each = 0;

  void SpreadOver(int64_t steps) { each = CeilDiv(end - rows, steps); }

  void Step() {
    for (int64_t left = each; left > 0 && rows < end; --left, ++rows) {
      UNROLL for (int i = 0; i < kPanel; i += 16) {
        __builtin_prefetch(output + *rows * stride + i, 1, 2);
        if (residual) __builtin_prefetch(residual + *rows * stride + i, 0, 2);
      }
    }
  }
};

// How many vectors of columns a tile of these rows has, if `sums` vectors fit in registers.
constexpr int TileVectors(int rows, int sums = kSums) {
  int vectors = std::min(kPanel / kLanes, 8);
  while (rows * vectors > sums) vectors /= 2;
  return vectors;
}

// Lays out a matrix whose weight for output c and input k is from[c * across + k * down].
template <typename Weight>
void Pack(const Weight* from, int64_t columns, int64_t depth, int64_t across, int64_t down,
          Weight* panels) {
  constexpr int kStrip = 8;  // More rows of a power-of-two length would evict one another.
  constexpr int kBand = 64;  // The depth of a part that stays in the L1 cache.
  for (int64_t first = 0; first < columns; first += kPanel) {
    for (int64_t top = 0; top < depth; top += kBand) {
      for (int64_t c = first; c < std::min(first + kPanel, columns); c += kStrip) {
        const int64_t strip = std::min<int64_t>(kStrip, columns - c);
        for (int64_t k = top; k < std::min(top + kBand, depth); ++k) {
          Weight* to = panels + first * depth + k * kPanel + c - first;
          UNROLL for (int i = 0; i < kStrip; ++i) {
            if (i < strip) to[i] = from[(c + i) * across + k * down];
          }
        }
      }
    }
  }
}

}  // namespace spec_jax
