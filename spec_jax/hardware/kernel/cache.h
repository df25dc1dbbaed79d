// The cache of keys and values, [batch][heads][slots][size]. It is float32 or, for a model that is
// rounded anyway, bfloat16, which halves what attention has to read.
#pragma once

#include <algorithm>
#include <limits>

#include "pool.h"
#include "simd.h"

namespace spec_jax {

// A place among the keys or the values.
struct Cached {
  void* address;
  bool narrow = false;  // In bfloat16.

  Cached operator+(int64_t count) const {
    return {(void*)((uintptr_t)address + count * (narrow ? 2 : 4)), narrow};
  }

  // The next `count` numbers as floats. They are widened into `room` if need be.
  const float* Read(int64_t count, float* room) const {
    if (!narrow) return static_cast<const float*>(address);
    const BFloat16* from = static_cast<const BFloat16*>(address);
    int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes) Store(room + i, Load(from + i));
    for (; i < count; ++i) {
      const uint32_t bits = uint32_t{from[i].bits} << 16;
      std::memcpy(room + i, &bits, sizeof bits);
    }
    return room;
  }

  // What a reader would get back for these values.
  Floats AsHeld(Floats values) const {
    if (!narrow) return values;
    const Words bits = (Words)values, nearest = (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
    return values == values ? (Floats)nearest : Splat(std::numeric_limits<float>::quiet_NaN());
  }

  // Stores at most `count` lanes of what AsHeld gave.
  void Write(Floats values, int64_t count) const {
    if (!narrow) return Store(static_cast<float*>(address), values, count);
    using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
    const Halves halves = __builtin_convertvector((Words)values >> 16, Halves);
    if (count >= kLanes) return (void)std::memcpy(address, &halves, sizeof halves);
    std::memcpy(address, &halves, count * sizeof(BFloat16));
  }

  // Requests the numbers from `first` up to `last`. It must be inlined: GCC takes a function that
  // only prefetches for one that does nothing, and removes the calls to it.
  template <bool kToWrite = false>
  INLINE void Prefetch(int64_t first, int64_t last) const {
    for (int64_t i = first; i < last; i += narrow ? 32 : 16) {
      __builtin_prefetch((*this + i).address, kToWrite, 2);
    }
  }
};

struct CacheWrite {
  int64_t batch, heads, slots, size, count;
  const int32_t* start;                // [batch]: the first slot to write.
  const float *new_keys, *new_values;  // [batch][count][heads][size]
  Cached keys, values;
};

// A masked slot's value is still multiplied by 0, so a NaN there would spoil other queries. It is
// moved to the key, which spoils only those that attend to it.
inline void Write(Pool& pool, const CacheWrite& write) {
  const int64_t heads = write.batch * write.heads;
  pool.Run(heads, 4 * heads * write.count * write.size, [&](int64_t i) {
    const CacheWrite w = write;  // So that the compiler need not read it again after each store.
    const auto first_slot = [&](int64_t head) {
      return (head * w.slots + w.start[head / w.heads]) * w.size;
    };
    // A step writes one slot of each head, and would otherwise wait for each in turn.
    const int64_t later = first_slot(std::min(i + 4, heads - 1));
    w.keys.Prefetch<true>(later, later + w.size), w.values.Prefetch<true>(later, later + w.size);
    int64_t from = (i / w.heads * w.count * w.heads + i % w.heads) * w.size, to = first_slot(i);
    for (int64_t t = 0; t < w.count; ++t, from += w.heads * w.size, to += w.size) {
      for (int64_t d = 0; d < w.size; d += kLanes) {
        const int64_t left = w.size - d;
        const Floats key = Load(w.new_keys + from + d, left);
        const Floats value = w.values.AsHeld(Load(w.new_values + from + d, left));
        const Floats nan_or_zero = value - value;
        const auto finite = nan_or_zero == 0.f;
        (w.keys + to + d).Write(w.keys.AsHeld(finite ? key : nan_or_zero), left);
        (w.values + to + d).Write(finite ? value : Floats{}, left);
      }
    }
  });
}

}  // namespace spec_jax
