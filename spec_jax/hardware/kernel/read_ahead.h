// Keeps memory busy while a thread waits for its next job.
//
// A model multiplies by its matrices in the same order in every pass. So a thread remembers where
// it began reading after each matrix last time, and prefetches from there. A prefetch cannot fault
// or change a result, so a wrong prediction, even of freed memory, only wastes the wait.
#pragma once

#include <cstdint>

namespace spec_jax {

class ReadAhead {
 public:
  static ReadAhead& OfThisThread() {
    static thread_local ReadAhead instance;
    return instance;
  }

  // This thread is about to read `part` of `matrix`. Only the first part of each is noted.
  void Reading(const void* matrix, const void* part) {
    if (matrix == matrix_) return;
    successors_[Slot(matrix_)] = reinterpret_cast<uintptr_t>(part);
    matrix_ = matrix;
    next_ = successors_[Slot(matrix)];
    end_ = next_ ? next_ + kMostBytes : 0;
  }

  // Requests a few lines, so that the caller can soon look for work again. False if none are left.
  bool Step() {
    if (next_ >= end_) return false;
    for (int line = 0; line < 16; ++line, next_ += 64) __builtin_prefetch((const void*)next_, 0, 2);
    return true;
  }

 private:
  static constexpr int kSlotBits = 12;
  static constexpr int kMostBytes = 256 << 10;  // Half of a small L2 cache.

  static int Slot(const void* matrix) {  // Fibonacci hashing.
    return uint64_t{reinterpret_cast<uintptr_t>(matrix)} * 0x9E3779B97F4A7C15 >> (64 - kSlotBits);
  }

  uintptr_t successors_[1 << kSlotBits] = {};
  const void* matrix_ = nullptr;
  uintptr_t next_ = 0, end_ = 0;
};

}  // namespace spec_jax
