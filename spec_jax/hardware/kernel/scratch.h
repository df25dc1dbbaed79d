// Working memory that a thread keeps from one call to the next.
#pragma once

#include <cstdint>
#include <vector>

namespace spec_jax {

class Scratch {
 public:
  template <typename Item = float>
  Item* Reserve(int64_t count) {
    const size_t lines = count * sizeof(Item) / sizeof(Line) + 1;
    if (lines_.size() < lines) lines_.resize(lines);
    return reinterpret_cast<Item*>(lines_.data());
  }

 private:
  struct alignas(64) Line {
    float values[16];
  };
  std::vector<Line> lines_;
};

}  // namespace spec_jax
