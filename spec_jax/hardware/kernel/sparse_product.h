// Products of rows that are mostly zero, as they are after a ReLU: in T5 v1.0, about 97% are.
//
// Adding a product with zero changes no sum. So these skip the zeros, never read the weights that
// go with them, and give the same bits as the products that read everything.
#pragma once

#include <algorithm>

#include "float_product.h"
#include "integer_product.h"

namespace spec_jax {

// With a larger share of nonzero inputs, a tile of several rows is faster than its rows one by one.
// In integers a tile is so fast that skipping pays only if it leaves most of the weights unread.
constexpr float MostSparseShare(int rows, bool integers) {
  return std::min(0.125f, integers ? 0.4f / rows : 1);
}

// A nonzero input. For int8 it is four inputs, of which one or more is nonzero.
struct Term {
  int32_t place;  // Of its weights along the panel.
  union {
    float value;
    int32_t four;
  };
  // These are the group's, in its last term. The scale is 0 in the others.
  int32_t start;
  float scale;
};

// Calls visit(k) for each k below `count` at which words[k] has any of the `bits` set.
template <typename Visit>
INLINE void ForEachNonzero(const void* words, int64_t count, int32_t bits, const Visit& visit) {
  for (int64_t first = 0; first < count; first += 64) {
    uint64_t found = 0;
    for (int64_t k = first; k < std::min(first + 64, count); k += kLanes) {
      const Ints some = (Ints)Load(static_cast<const float*>(words) + k, count - k);
      found |= uint64_t{NonzeroLanes(some & bits)} << (k - first);
    }
    for (; found; found &= found - 1) visit(first + __builtin_ctzll(found));
  }
}

inline int64_t CountNonzero(const float* values, int64_t depth) {
  Ints counts = {};
  for (int64_t k = 0; k < depth; k += kLanes) counts -= Load(values + k, depth - k) != 0.f;
  return Reduce(counts, [](Ints a, Ints b) { return a + b; });
}

// Returns the number of terms.
inline int ListTerms(const float* values, int64_t depth, Term* terms) {
  int count = 0;
  ForEachNonzero(values, depth, kAllButSign, [&](int32_t k) { terms[count++] = {k, {values[k]}}; });
  return count;
}

inline int ListIntegerTerms(const float* values, int64_t depth, Term* terms) {
  int count = 0;
  for (int64_t first = 0; first < depth; first += kGroup) {
    Group group;
    RoundGroup(values + first, depth - first, group);
    const int before = count;
    const auto add = [&](int32_t quad) {
      terms[count] = {int32_t(first / 4 + quad)};
      terms[count++].four = Read<int32_t>(group.values + 4 * quad);
    };
    ForEachNonzero(group.values, kGroup / 4, -1, add);
    if (std::isnan(group.scale)) add(0);
    if (count > before) terms[count - 1].start = group.start, terms[count - 1].scale = group.scale;
  }
  return count;
}

constexpr int kSparseVectors = TileVectors(1), kSparseColumns = kSparseVectors * kLanes;

// The processor cannot foresee these reads. So each term requests its weights in the next panel.
template <typename Weight>
INLINE void PrefetchTerm(const Weight* weights, int64_t to_next_panel) {
  UNROLL for (int line = 0; line < int(kSparseColumns * sizeof(Weight)); line += 64) {
    __builtin_prefetch((const void*)((uintptr_t)weights + to_next_panel + line), 0, 2);
  }
}

// sums[kPanel] = the terms · panel[depth][kPanel]
template <typename Weight>
void MultiplyTerms(const Term* terms, int count, int64_t depth, const Weight* panel, float* sums) {
  for (int column = 0; column < kPanel; column += kSparseColumns) {
    Floats row[kSparseVectors] = {};
    for (const Term* term = terms; term < terms + count; ++term) {
      const Weight* weights = panel + term->place * kPanel + column;
      PrefetchTerm(weights, depth * kPanel * sizeof(Weight));
      UNROLL for (int v = 0; v < kSparseVectors; v += 2) {
        Floats w[2];
        LoadPair(weights + v * kLanes, w);
        UNROLL for (int i : {0, 1}) row[v + i] = MultiplyAdd(Splat(term->value), w[i], row[v + i]);
      }
    }
    UNROLL for (int v = 0; v < kSparseVectors; ++v) Store(sums + column + v * kLanes, row[v]);
  }
  RestoreOrder<Weight>(sums, 1);
}

inline void MultiplyTerms(const Term* terms, int count, int64_t depth, const Quad* panel,
                          float* sums) {
  for (int column = 0; column < kPanel; column += kSparseColumns) {
    Floats row[kSparseVectors] = {};
    Ints dots[kSparseVectors] = {};
    for (const Term* term = terms; term < terms + count; ++term) {
      const Quad* weights = panel + term->place * kPanel + column;
      PrefetchTerm(weights, CeilDiv(depth, 4) * kPanel * sizeof(Quad));
      // A branch for a group's last term would often be mispredicted. The others add zero.
      const int32_t goes_on = -(term->scale == 0);
      UNROLL for (int v = 0; v < kSparseVectors; ++v) {
        dots[v] += AddDots(Splat(term->start), LoadQuads(weights + v * kLanes), Splat(term->four));
        row[v] = MultiplyAdd(__builtin_convertvector(dots[v], Floats), Splat(term->scale), row[v]);
        dots[v] &= goes_on;
      }
    }
    UNROLL for (int v = 0; v < kSparseVectors; ++v) Store(sums + column + v * kLanes, row[v]);
  }
}

}  // namespace spec_jax
