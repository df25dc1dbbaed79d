// Products of a few rows with large matrices, reading each weight from memory once.
//
// A matrix is stored as panels [columns / kPanel][depth][kPanel]. Every output is summed over
// depth in order, so a row gives the same bits alone or among others, on any number of threads.
#pragma once

#include <algorithm>
#include <cmath>
#include <type_traits>
#include <vector>

#include "pool.h"
#include "read_ahead.h"
#include "scratch.h"
#include "simd.h"

namespace spec_jax {

constexpr int kPanel = 64;
constexpr int kChunk = 64;       // Depth of the piece of a panel that stays in the L1 cache.
constexpr int kTileRows = 6;     // Rows whose sums stay in registers.
constexpr int kBatchRows = 192;  // Rows that share one reading of the weights.
// Widening weights takes the units that multiply, so from this many tiles on it is done only once.
// With fewer, memory would idle for longer than that saves.
constexpr int kTilesToWiden = 8;
constexpr int kPrefetchBytes = 4096;
constexpr int kMoveCost = 8;  // Of moving a float, in multiplications.

// Both are in the order of their names in hardware/backend.py.
enum class Format { kFloat32, kBFloat16, kInt8, kFloat16 };
enum class Activation { kNone, kRelu, kGelu, kSilu, kExactGelu };

// output = activation(input · panels * scales + bias) + residual; null parts are left out.
struct Product {
  Format format;
  const void* panels;
  const float* scales;
  const float* bias;
  Activation activation;
  const float* residual;
  float* output;
  int64_t columns;
  int64_t stride = columns;  // Between rows of the output, if these are only some of its columns.
};

struct Input {
  const float* values;
  const bool* live;  // Other rows cost nothing, and their outputs are zero.
  int64_t rows, depth;
  const float* norm_scale;  // If given, rows are RMS-normalised first.
  float epsilon;
  const float* norm_bias;  // If given too, the norm is a layer norm.
};

// The weights to request while one tile is computed: `stride` bytes for each step of depth.
struct Prefetch {
  uintptr_t address;
  int stride;
};

constexpr int TileVectors(int rows) {
  int vectors = std::min(kPanel / kLanes, 8);
  while (rows * vectors > kSums) vectors /= 2;
  return vectors;
}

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
                   Prefetch ahead) {
  static constexpr decltype(&MultiplyTile<1, Weight>) kTiles[kTileRows] = {
      MultiplyTile<1>, MultiplyTile<2>, MultiplyTile<3>,
      MultiplyTile<4>, MultiplyTile<5>, MultiplyTile<6>};
  const int tiles = CeilDiv(rows, kTileRows);
  for (int tile = 0, row = 0; tile < tiles; ++tile, ahead.address += ahead.stride * kChunk) {
    const int count = rows / tiles + (tile < rows % tiles);
    kTiles[count - 1](x + row * kChunk, chunk, depth, sums + row * kPanel, ahead);
    row += count;
  }
}

// sums[rows][kPanel] = x[depth / kChunk][rows][kChunk] · panel[depth][kPanel]
template <typename Weight>
void MultiplyPanel(const float* x, int rows, int64_t depth, const Weight* panel, float* sums) {
  constexpr int kChunkBytes = kChunk * kPanel * sizeof(Weight);
  const int tiles = CeilDiv(rows, kTileRows);
  // Later passes reread a chunk from the cache, and memory must not idle meanwhile: all the
  // passes fetch the next chunk between them.
  const bool one_pass = tiles == 1 && TileVectors(rows) * kLanes == kPanel;
  const int lead = one_pass ? kPrefetchBytes : kChunkBytes;
  const int stride = CeilDiv(kPanel * sizeof(Weight), tiles);
  std::fill_n(sums, rows * kPanel, 0.f);
  for (int64_t k = 0; k < depth; k += kChunk) {
    const Weight* chunk = panel + k * kPanel;
    const Prefetch ahead{reinterpret_cast<uintptr_t>(chunk) + lead, stride};
    const int count = std::min<int64_t>(kChunk, depth - k);
    if (sizeof(Weight) == sizeof(float) || tiles < kTilesToWiden) {
      MultiplyChunk(x + k * rows, rows, chunk, count, sums, ahead);
      continue;
    }
    Floats wide[kChunk * kPanel / kLanes];
    for (int v = 0; v < count * kPanel / kLanes; v += 2) LoadPair(chunk + v * kLanes, wide + v);
    MultiplyChunk(x + k * rows, rows, reinterpret_cast<const float*>(wide), count, sums, ahead);
  }
  if constexpr (std::is_same_v<Weight, BFloat16>) {  // LoadPair parted even columns from odd ones.
    constexpr auto lanes = std::make_integer_sequence<int, kLanes>();
    for (float* pair = sums; pair < sums + rows * kPanel; pair += 2 * kLanes) {
      const Floats even = Load(pair), odd = Load(pair + kLanes);
      Store(pair, Interleave<0>(even, odd, lanes));
      Store(pair + kLanes, Interleave<1>(even, odd, lanes));
    }
  }
}

// The normal distribution's cumulative function. Its tail is erfc(|x| / √2) / 2, from the Chebyshev
// fit in Numerical Recipes, whose relative error is below 1.2e-7.
INLINE Floats NormalCdf(Floats x) {
  const Floats z = (x < 0.f ? -x : x) * 0.70710678f, t = 1.f / (1.f + 0.5f * z);
  Floats series = Splat(0.17087277f);
  UNROLL for (float term : {-0.82215223f, 1.48851587f, -1.13520398f, 0.27886807f, -0.18628806f,
                            0.09678418f, 0.37409196f, 1.00002368f, -1.26551223f}) {
    series = MultiplyAdd(series, t, Splat(term));
  }
  const Floats tail = 0.5f * t * Exp(MultiplyAdd(-z, z, series));
  return x < 0.f ? tail : 1.f - tail;
}

INLINE Floats Activate(Floats x, Activation activation) {
  switch (activation) {
    case Activation::kRelu:
      return x < 0.f ? Floats{} : x;
    case Activation::kGelu:  // The tanh form: (1 + tanh u) / 2 is the sigmoid of 2u.
      return x / (1.f + Exp(-1.59576912f * (x + 0.044715f * x * x * x)));
    case Activation::kSilu:
      return x / (1.f + Exp(-x));
    case Activation::kExactGelu:
      return x * NormalCdf(x);
    default:
      return x;
  }
}

// `job` tells this call of Linear from others.
inline void ComputePanel(const void* job, const Product& product, int64_t panel, const float* x,
                         const int64_t* rows, int count, int64_t depth) {
  static thread_local Scratch scratch;
  float* sums = scratch.Reserve(count * kPanel);
  const int64_t first = panel * kPanel, last = std::min(first + kPanel, product.columns);
  for (int r = 0; r < count; ++r) {  // These would otherwise be waited for, a row at a time.
    for (int64_t at = rows[r] * product.stride + first, i = 0; i < kPanel; i += 16) {
      __builtin_prefetch(product.output + at + i, 1, 2);
      if (product.residual) __builtin_prefetch(product.residual + at + i, 0, 2);
    }
  }
  const auto multiply = [&](auto* panels) {
    ReadAhead::OfThisThread().Reading(job, panels + first * depth);
    MultiplyPanel(x, count, depth, panels + first * depth, sums);
  };
  switch (product.format) {
    case Format::kFloat32: multiply(static_cast<const float*>(product.panels)); break;
    case Format::kBFloat16: multiply(static_cast<const BFloat16*>(product.panels)); break;
    case Format::kFloat16: multiply(static_cast<const Float16*>(product.panels)); break;
    case Format::kInt8: multiply(static_cast<const int8_t*>(product.panels)); break;
  }
  for (int r = 0; r < count; ++r) {
    for (int64_t column = first; column < last; column += kLanes) {
      const int64_t at = rows[r] * product.stride + column, left = last - column;
      Floats y = Load(sums + r * kPanel + column - first);
      if (product.scales) y *= Load(product.scales + column, left);
      if (product.bias) y += Load(product.bias + column, left);
      y = Activate(y, product.activation);
      if (product.residual) y += Load(product.residual + at, left);
      Store(product.output + at, y, left);
    }
  }
}

// Copies one row, normalised, to where MultiplyPanel reads it as one of `count`.
inline void StageRow(const Input& input, int64_t row, int count, float* staged) {
  const float* values = input.values + row * input.depth;
  float mean = 0, factor = 1;
  if (input.norm_bias) {
    Floats sums = {};
    for (int64_t k = 0; k < input.depth; k += kLanes) sums += Load(values + k, input.depth - k);
    mean = Sum(sums) / input.depth;
  }
  const Floats means = Splat(mean);
  const auto centred = [&](int64_t k) {  // Lanes past the end stay zero.
    return Load(values + k, input.depth - k) - Load((const float*)&means, input.depth - k);
  };
  if (input.norm_scale) {
    Floats squares = {};
    for (int64_t k = 0; k < input.depth; k += kLanes) {
      const Floats x = centred(k);
      squares = MultiplyAdd(x, x, squares);
    }
    factor = 1 / std::sqrt(Sum(squares) / input.depth + input.epsilon);
  }
  for (int64_t k = 0; k < input.depth; k += kLanes) {
    Floats x = centred(k);
    if (input.norm_scale) x = x * factor * Load(input.norm_scale + k, input.depth - k);
    if (input.norm_bias) x += Load(input.norm_bias + k, input.depth - k);
    Store(staged + (k - k % kChunk) * count + k % kChunk, x);
  }
}

// Lays out a matrix whose weight for output c and input k is from[c * across + k * down].
template <typename Weight>
void Pack(const Weight* from, int64_t columns, int64_t depth, int64_t across, int64_t down,
          Weight* panels) {
  constexpr int kStrip = 8;  // More rows of a power-of-two length would evict one another.
  for (int64_t first = 0; first < columns; first += kPanel) {
    for (int64_t top = 0; top < depth; top += kChunk) {
      for (int64_t c = first; c < std::min(first + kPanel, columns); c += kStrip) {
        const int64_t strip = std::min<int64_t>(kStrip, columns - c);
        for (int64_t k = top; k < std::min(top + kChunk, depth); ++k) {
          Weight* to = panels + first * depth + k * kPanel + c - first;
          UNROLL for (int i = 0; i < kStrip; ++i) {
            if (i < strip) to[i] = from[(c + i) * across + k * down];
          }
        }
      }
    }
  }
}

// Several products of the same input make one job.
inline void Linear(Pool& pool, const Input& input, const std::vector<Product>& products) {
  std::vector<int64_t> live, dead;
  for (int64_t row = 0; row < input.rows; ++row) (input.live[row] ? live : dead).push_back(row);
  int64_t panels = 0;
  for (const Product& product : products) panels += CeilDiv(product.columns, kPanel);
  pool.Run(dead.size(), kMoveCost * dead.size() * panels * kPanel, [&](int64_t i) {
    for (const Product& p : products) std::fill_n(p.output + dead[i] * p.stride, p.columns, 0.f);
  });

  static thread_local Scratch scratch;
  const int64_t total = live.size(), batches = CeilDiv(total, kBatchRows);
  for (int64_t batch = 0; batch < batches; ++batch) {
    const int64_t first = total * batch / batches;
    const int count = total * (batch + 1) / batches - first;
    const int64_t* rows = live.data() + first;
    float* x = scratch.Reserve(count * CeilDiv(input.depth, kChunk) * kChunk);
    pool.Run(count, 2 * kMoveCost * count * input.depth,
             [&](int64_t r) { StageRow(input, rows[r], count, x + r * kChunk); });
    pool.Run(panels, panels * kPanel * input.depth * count, [&](int64_t panel) {
      const Product* product = products.data();
      for (; panel >= CeilDiv(product->columns, kPanel); ++product) {
        panel -= CeilDiv(product->columns, kPanel);
      }
      ComputePanel(products[0].panels, *product, panel, x, rows, count, input.depth);
    });
  }
}

}  // namespace spec_jax
