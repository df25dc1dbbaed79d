// Masked attention of a block of queries over a cache.
//
// Slots past the last one that a row may see are never read, so spare capacity is free. Sums over
// slots run in order and a masked slot adds exactly zero, so a query's result depends neither on
// the rest of its block nor on the masked slots between those it sees.
#pragma once

#include <algorithm>
#include <limits>
#include <vector>

#include "cache.h"
#include "pool.h"
#include "scratch.h"
#include "simd.h"

namespace spec_jax {

struct Attention {
  int64_t batch, queries, heads, cached_heads, slots, size;
  const float* query;       // [batch][queries][heads][size]
  Cached keys, values;      // [batch][cached_heads][slots][size]
  const bool* mask;         // [batch][queries][slots]
  const uint8_t* buckets;   // Like the mask: indices into a head's row of the table. May be null.
  const float* bias_table;  // [heads][bucket_count]
  int64_t bucket_count;
  float scale;
  float* output;  // Like the query; zero where a query sees nothing.
};

constexpr int kQueryGroup = 24;  // Queries that share one reading of a head's keys and values.
constexpr int kValueVectors = kSums / 6;

// Dot products of one query with `count` <= kLanes consecutive keys. kSize, if not 0, is `size`.
template <int kSize, typename Number>
INLINE Floats Dots(const float* query, const Number* keys, int64_t count, int64_t size) {
  if (kSize) size = kSize;
  Floats sums[kLanes] = {};
  for (int64_t d = 0; d < size; d += kLanes) {
    const int64_t left = kSize ? kLanes : size - d;
    const Floats q = Load(query + d, left);
    UNROLL for (int s = 0; s < kLanes; ++s) {
      if (s < count) sums[s] = MultiplyAdd(q, Load(keys + s * size + d, left), sums[s]);
    }
  }
  return SumEach(sums);
}

// Turns scores into unnormalised softmax weights, in place.
inline void Weigh(const Attention& a, int64_t row, int64_t head, int64_t reach, float* scores) {
  constexpr float kNever = -std::numeric_limits<float>::infinity();
  const bool* __restrict mask = a.mask + row * a.slots;
  if (a.buckets) {
    const uint8_t* buckets = a.buckets + row * a.slots;
    const float* table = a.bias_table + head * a.bucket_count;
    for (int64_t s = 0; s < reach; ++s) scores[s] += table[buckets[s]];
  }
  const int64_t padded = CeilDiv(reach, kLanes) * kLanes;
  Floats highest = Splat(kNever);
  for (int64_t s = 0; s < padded; s += kLanes) {
    int8_t tail[kLanes] = {};
    const int8_t* visible = reinterpret_cast<const int8_t*>(mask + s);
    if (s + kLanes > reach) visible = static_cast<int8_t*>(std::memcpy(tail, visible, reach - s));
    const Floats score = Load(visible) != 0.f ? Load(scores + s) : Splat(kNever);
    highest = score > highest ? score : highest;
    Store(scores + s, score);
  }
  const int32_t bits = Reduce((Ints)highest, [](Ints a, Ints b) {
    return (Floats)a > (Floats)b ? a : b;
  });
  const float peak = Read<float>(&bits);
  for (int64_t s = 0; s < padded; s += kLanes) Store(scores + s, Exp(Load(scores + s) - peak));
}

// out[r] = Σ weights[r][s] · values[s] / Σ weights[r][s]
template <int kRows, int kSize, typename Number>
void Mix(const float* weights, int64_t stride, const Number* values, int64_t reach, int64_t size,
         float* const* out) {
  constexpr int kVectors = kSize ? kValueVectors : 1;
  float totals[kRows] = {};
  for (int64_t s = 0; s < reach; ++s) {
    UNROLL for (int r = 0; r < kRows; ++r) totals[r] += weights[r * stride + s];
  }
  for (int64_t d = 0; d < size; d += kVectors * kLanes) {
    const int64_t left = kSize ? kLanes : size - d;
    Floats sums[kRows][kVectors] = {};
    for (int64_t s = 0; s < reach; ++s) {
      Floats value[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) {
        value[v] = Load(values + s * size + d + v * kLanes, left);
      }
      UNROLL for (int r = 0; r < kRows; ++r) {
        const Floats weight = Splat(weights[r * stride + s]);
        UNROLL for (int v = 0; v < kVectors; ++v) {
          sums[r][v] = MultiplyAdd(weight, value[v], sums[r][v]);
        }
      }
    }
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        Store(out[r] + d + v * kLanes, sums[r][v] / totals[r], left);
      }
    }
  }
}

// Live queries of one batch row.
struct QueryGroup {
  int64_t batch, reach = 0;
  int count = 0;
  int64_t rows[kQueryGroup];
};

// Where a head's keys begin in the cache, and its values.
inline int64_t HeadOffset(const Attention& a, int64_t batch, int64_t head) {
  return (batch * a.cached_heads + head / (a.heads / a.cached_heads)) * a.slots * a.size;
}

// `next` is the offset of the head that this thread will probably read next. Number is the type of
// the keys and values.
template <int kSize, typename Number>
void AttendHead(const Attention& a, const QueryGroup& group, int64_t head, int64_t next) {
  static constexpr decltype(&Mix<1, kSize, Number>) kMixes[] = {
      Mix<1, kSize>, Mix<2, kSize>, Mix<3, kSize>, Mix<4, kSize>, Mix<5, kSize>, Mix<6, kSize>};
  const int64_t own = HeadOffset(a, group.batch, head), reach = group.reach;
  const int64_t stride = (CeilDiv(reach, 16) | 1) * 16;
  const int64_t piece = kLanes * a.size, used = reach * a.size;  // In numbers, of keys or values.

  static thread_local Scratch scratch;
  float* scores = scratch.Reserve(group.count * (stride + a.size));
  float* queries = scores + group.count * stride;
  const Number* keys = static_cast<const Number*>(a.keys.address) + own;
  const Number* values = static_cast<const Number*>(a.values.address) + own;
  float* out[kQueryGroup];
  for (int r = 0; r < group.count; ++r) {
    const int64_t at = (group.rows[r] * a.heads + head) * a.size;
    std::copy_n(a.query + at, a.size, queries + r * a.size);
    out[r] = a.output + at;
  }
  const int64_t share = CeilDiv(piece, 32 * group.count) * 32;
  for (int64_t s = 0, at = 0; s < reach; s += kLanes, at += piece) {
    // The next piece is fetched while this one is multiplied, a share with each query. Memory sets
    // the pace here, so nothing past `reach` is.
    const bool is_last = s + kLanes >= reach;
    const int64_t ahead = is_last ? next : own + at + piece;
    const int64_t length = std::min(piece, is_last ? used : used - at - piece);
    const Number* from = keys + at;
    for (int r = 0; r < group.count; ++r) {
      (a.keys + ahead).Prefetch(r * share, std::min((r + 1) * share, length));
      (a.values + ahead).Prefetch(r * share, std::min((r + 1) * share, length));
      const float* query = queries + r * a.size;
      const Floats dots = s + kLanes <= reach ? Dots<kSize>(query, from, kLanes, a.size)
                                              : Dots<kSize>(query, from, reach - s, a.size);
      Store(scores + r * stride + s, dots * a.scale);
    }
  }
  for (int r = 0; r < group.count; ++r) Weigh(a, group.rows[r], head, reach, scores + r * stride);
  for (int r = 0; r < group.count; r += 6) {
    kMixes[std::min(group.count - r, 6) - 1](scores + r * stride, stride, values, reach, a.size,
                                             out + r);
  }
}

template <typename Number>
auto ForSize(int64_t size) {
  if (size == 64) return AttendHead<64, Number>;
  return size == 128 ? AttendHead<128, Number> : AttendHead<0, Number>;
}

// One more than the last slot that is set.
inline int64_t Reach(const bool* mask, int64_t slots) {
  while (slots >= 8 && Read<uint64_t>(mask + slots - 8) == 0) slots -= 8;
  while (slots > 0 && !mask[slots - 1]) --slots;
  return slots;
}

inline void Attend(Pool& pool, const Attention& a) {
  std::vector<QueryGroup> groups;
  int64_t cost = 0;
  for (int64_t row = 0; row < a.batch * a.queries; ++row) {
    const int64_t reach = Reach(a.mask + row * a.slots, a.slots), batch = row / a.queries;
    if (reach == 0) {
      std::fill_n(a.output + row * a.heads * a.size, a.heads * a.size, 0.f);
      continue;
    }
    if (groups.empty() || groups.back().batch != batch || groups.back().count == kQueryGroup) {
      groups.push_back({batch});
    }
    QueryGroup& group = groups.back();
    group.rows[group.count++] = row;
    group.reach = std::max(group.reach, reach);
    cost += 8 * reach * a.heads * a.size;
  }
  const auto attend = a.keys.narrow ? ForSize<BFloat16>(a.size) : ForSize<float>(a.size);
  const int64_t count = groups.size() * a.heads;
  pool.Run(count, cost, [&](int64_t i) {  // A row's heads in turn, as they lie in memory.
    const int64_t next = (i + 1) % count;
    const int64_t next_offset = HeadOffset(a, groups[next / a.heads].batch, next % a.heads);
    attend(a, groups[i / a.heads], i % a.heads, next_offset);
  });
}

}  // namespace spec_jax
