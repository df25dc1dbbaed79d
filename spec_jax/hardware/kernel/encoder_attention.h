// An encoder's attention, in which every token sees all the tokens of its row.
//
// Here a vector's lanes are queries, where in attention.h they are the features of one query. Both
// products are then plain matrix products, and the softmax needs no sum across lanes. Slots are
// taken a block at a time with a running maximum, as in FlashAttention (arXiv 2205.14135), so the
// scores stay in the L1 cache. No lane affects another, so a token's result depends neither on the
// batch nor on the padding.
#pragma once

#include "attention.h"

namespace spec_jax {

constexpr int kQueryVectors = kSums / 6, kQueries = kQueryVectors * kLanes;
constexpr int kSlotBlock = 96;

// sums[r] = sums[r] * keep + Σ_k left[r * across + k * down] * right[k], or with no `keep` just the
// last term. The rows of `right` and `sums` have a float for each query.
template <int kRows>
void MultiplyQueries(const float* left, int64_t across, int64_t down, const float* right,
                     int64_t depth, const Floats* keep, float* sums) {
  Floats tile[kRows][kQueryVectors] = {};
  if (keep) {
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int v = 0; v < kQueryVectors; ++v) {
        tile[r][v] = Load(sums + r * kQueries + v * kLanes) * keep[v];
      }
    }
  }
  _Pragma("GCC unroll 4") for (int64_t k = 0; k < depth; ++k) {
    Floats own[kQueryVectors];
    UNROLL for (int v = 0; v < kQueryVectors; ++v) own[v] = Load(right + k * kQueries + v * kLanes);
    UNROLL for (int r = 0; r < kRows; ++r) {
      const Floats value = Splat(left[r * across + k * down]);
      UNROLL for (int v = 0; v < kQueryVectors; ++v) {
        tile[r][v] = MultiplyAdd(value, own[v], tile[r][v]);
      }
    }
  }
  UNROLL for (int r = 0; r < kRows; ++r) {
    UNROLL for (int v = 0; v < kQueryVectors; ++v) Store(sums + r * kQueries + v * kLanes, tile[r][v]);
  }
}

inline void MultiplyQueries(const float* left, int64_t rows, int64_t across, int64_t down,
                            const float* right, int64_t depth, const Floats* keep, float* sums) {
  static constexpr decltype(&MultiplyQueries<1>) kTiles[] = {
      MultiplyQueries<1>, MultiplyQueries<2>, MultiplyQueries<3>,
      MultiplyQueries<4>, MultiplyQueries<5>, MultiplyQueries<6>};
  for (int64_t r = 0; r < rows; r += 6) {
    kTiles[std::min<int64_t>(rows - r, 6) - 1](left + r * across, across, down, right, depth, keep,
                                               sums + r * kQueries);
  }
}

// One head, for the queries from `first` on in a row of `length` tokens.
inline void AttendToAllInHead(const Attention& a, int64_t row, int64_t head, int64_t first,
                              int64_t length) {
  const int64_t count = std::clamp<int64_t>(length - first, 0, kQueries), stride = a.heads * a.size;
  const int64_t at = (row * a.queries + first) * stride + head * a.size;
  for (int64_t q = count; q < std::min<int64_t>(kQueries, a.queries - first); ++q) {
    std::fill_n(a.output + at + q * stride, a.size, 0.f);
  }
  if (count == 0) return;

  static thread_local Scratch scratch;
  float* queries = scratch.Reserve((2 * a.size + kSlotBlock) * kQueries + kSlotBlock * a.size);
  float *mixed = queries + a.size * kQueries, *scores = mixed + a.size * kQueries;
  float* wide = scores + kSlotBlock * kQueries;
  for (int64_t q = 0; q < count; ++q) {  // They lie far apart, and would be waited for in turn.
    for (int64_t d = at + q * stride; d < at + q * stride + a.size; d += 16) {
      __builtin_prefetch(a.query + d), __builtin_prefetch(a.output + d, 1, 2);
    }
  }
  std::fill(queries, scores, 0.f);
  for (int64_t q = 0; q < count; ++q) {
    const float* query = a.query + at + q * stride;
    for (int64_t d = 0; d < a.size; ++d) queries[d * kQueries + q] = query[d] * a.scale;
  }
  Floats peaks[kQueryVectors], totals[kQueryVectors] = {}, keep[kQueryVectors];
  std::fill_n(peaks, kQueryVectors, Splat(std::numeric_limits<float>::lowest()));
  for (int64_t start = 0; start < length; start += kSlotBlock) {
    const int64_t slots = std::min<int64_t>(kSlotBlock, length - start);
    const int64_t from = HeadOffset(a, row, head) + start * a.size;
    const float* keys = (a.keys + from).Read(slots * a.size, wide);
    MultiplyQueries(keys, slots, a.size, 1, queries, a.size, nullptr, scores);
    UNROLL for (int v = 0; v < kQueryVectors; ++v) keep[v] = peaks[v];
    for (const float* slot = scores; slot < scores + slots * kQueries; slot += kQueries) {
      UNROLL for (int v = 0; v < kQueryVectors; ++v) {
        const Floats score = Load(slot + v * kLanes);
        peaks[v] = score > peaks[v] ? score : peaks[v];
      }
    }
    UNROLL for (int v = 0; v < kQueryVectors; ++v) totals[v] *= keep[v] = Exp(keep[v] - peaks[v]);
    for (float* slot = scores; slot < scores + slots * kQueries; slot += kQueries) {
      UNROLL for (int v = 0; v < kQueryVectors; ++v) {
        const Floats weight = Exp(Load(slot + v * kLanes) - peaks[v]);
        Store(slot + v * kLanes, weight);
        totals[v] += weight;
      }
    }
    const float* values = (a.values + from).Read(slots * a.size, wide);
    MultiplyQueries(values, a.size, 1, a.size, scores, slots, keep, mixed);
  }
  for (float* feature = mixed; feature < scores; feature += kQueries) {
    UNROLL for (int v = 0; v < kQueryVectors; ++v) {
      Store(feature + v * kLanes, Load(feature + v * kLanes) / totals[v]);
    }
  }
  for (int64_t q = 0; q < count; ++q) {
    float* output = a.output + at + q * stride;
    for (int64_t d = 0; d < a.size; ++d) output[d] = mixed[d * kQueries + q];
  }
}

// The mask is [batch][slots], and marks each row's tokens, which come first. There is no bias.
inline void AttendToAll(Pool& pool, const Attention& a) {
  std::vector<int64_t> lengths;
  int64_t cost = 0;
  for (int64_t row = 0; row < a.batch; ++row) {
    lengths.push_back(Reach(a.mask + row * a.slots, a.slots));
    cost += 2 * lengths[row] * lengths[row] * a.heads * a.size;
  }
  const int64_t groups = CeilDiv(a.queries, kQueries);
  pool.Run(a.batch * a.heads * groups, cost, [&](int64_t i) {
    const int64_t row = i / groups / a.heads;
    AttendToAllInHead(a, row, i / groups % a.heads, i % groups * kQueries, lengths[row]);
  });
}

}  // namespace spec_jax
