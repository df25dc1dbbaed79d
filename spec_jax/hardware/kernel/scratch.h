// Working memory that a thread keeps from one call to the next.
#pragma once

#include <cstdint>
#include <vector>

namespace spec_jax {

class Scratch {
 public:
  float* Reserve(int64_t floats) {
    const size_t lines = floats / 16 + 1;
    if (lines_.size() < lines) lines_.resize(lines);
    return reinterpret_cast<float*>(lines_.data());
  }

 private:
  struct alignas(64) Line {
    float values[16];
  };
  std::vector<Line> lines_;
};

}  // namespace spec_jax
