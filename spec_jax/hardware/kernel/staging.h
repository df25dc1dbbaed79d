// Prepares the rows of a product's input: normalised, and in the form that the product reads.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "float_product.h"
#include "integer_product.h"
#include "pool.h"
#include "scratch.h"
#include "sparse_product.h"

namespace spec_jax {

constexpr int kMoveCost = 8;  // Of moving a float, in multiplications.

struct Input {
  const float* values;
  const bool* live;  // Other rows cost nothing, and their outputs are zero.
  int64_t rows, depth;
  const float* norm_scale;  // If given, rows are RMS-normalised first.
  float epsilon;
  const float* norm_bias;  // If given too, the norm is a layer norm.
};

// Some of an input's rows, in one of three forms. The pointers of the other two are null.
struct Staged {
  const int64_t* rows;
  int count;
  int64_t depth;
  float* floats;
  Group* groups;
  Term* terms;  // [count][depth], of which each row uses the first `term_counts`.
  int* term_counts;
};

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

// Judged by a few rows, since the answer changes only the speed.
inline bool IsSparse(const Input& input, const int64_t* rows, int count, float most_share) {
  if (input.norm_scale) return false;
  const int samples = std::min(count, 3);
  float allowed = most_share * input.depth * samples;
  for (int i = 0; i < samples && allowed >= 0; ++i) {
    allowed -= CountNonzero(input.values + rows[count * i / samples] * input.depth, input.depth);
  }
  return allowed >= 0;
}

// The result is valid until this thread's next call. With `rounded`, it is for int8 weights.
inline Staged Stage(Pool& pool, const Input& input, const int64_t* rows, int count, bool rounded) {
  static thread_local Scratch memory, counts;
  const int64_t depth = input.depth;
  Staged x{rows, count, depth};
  const auto for_each_row = [&](const auto& stage) {
    pool.Run(count, 2 * kMoveCost * count * depth,
             [&](int64_t r) { stage(r, input.values + rows[r] * depth); });
  };
  if (IsSparse(input, rows, count, MostSparseShare(count, rounded))) {
    x.terms = memory.Reserve<Term>(count * depth), x.term_counts = counts.Reserve<int>(count);
    for_each_row([&](int64_t r, const float* values) {
      const auto list = rounded ? ListIntegerTerms : ListTerms;
      x.term_counts[r] = list(values, depth, x.terms + r * depth);
    });
  } else if (rounded) {
    x.groups = memory.Reserve<Group>(count * GroupsInRow(depth));
    for_each_row([&](int64_t r, const float* values) {
      if (input.norm_scale) {
        static thread_local Scratch own;
        float* normalised = own.Reserve(depth + kLanes);
        StageRow(input, rows[r], 1, normalised);
        values = normalised;
      }
      RoundRow(values, depth, count, x.groups + r * kChunkGroups);
    });
  } else {
    x.floats = memory.Reserve(count * CeilDiv(depth, kChunk) * kChunk);
    for_each_row([&](int64_t r, const float*) {
      StageRow(input, rows[r], count, x.floats + r * kChunk);
    });
  }
  return x;
}

}  // namespace spec_jax
