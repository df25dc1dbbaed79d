// Fails unless the integer product gives the bits of plain scalar code, which has no 16-bit sums.
// test_integer_products.py builds it for each instruction set.
#include "integer_product.h"

#include <cstdio>
#include <random>
#include <vector>

using namespace spec_jax;

float Expected(const float* x, int depth, const uint8_t* weights) {
  float sum = 0;
  for (int first = 0; first < depth; first += kGroup) {
    const int last = std::min(first + kGroup, depth);
    float peak = 0;
    for (int k = first; k < last; k += 2) {
      peak = std::max(peak, std::abs(x[k]) + (k + 1 < last ? std::abs(x[k + 1]) : 0));
    }
    int exponent;
    const float fraction = std::frexp(peak / 127, &exponent);
    const float scale = std::ldexp(std::ceil(fraction * (1 << kScaleBits)), exponent - kScaleBits);
    int64_t dot = 0;
    for (int k = first; k < last && peak; ++k) {
      dot += std::lrint(x[k] * (1 / scale)) * (weights[k / 4 * 4 * kPanel + k % 4] - 128);
    }
    sum += dot * scale;
  }
  return sum;
}

int main() {
  std::mt19937 engine;
  std::normal_distribution<float> normal;
  for (int rows : {1, 2, 3, 4, 5, 6, 13}) {
    for (int depth : {1, 63, 258, 640}) {
      // The first two columns have the largest weights, and the first row the largest pairs.
      std::vector<Quad> panel(CeilDiv(depth, 4) * kPanel);
      for (size_t i = 0; i < panel.size(); ++i) {
        const int column = i % kPanel;
        panel[i] = (column == 0 ? 0xffffffff : column == 1 ? 0 : engine()) | 0x01010101;
      }
      std::vector<float> x(rows * depth), sums(rows * kPanel);
      for (float& value : x) value = normal(engine) * (engine() % 90 ? 1 : 3e4f);
      std::fill_n(x.begin(), depth, rows % 2 ? 63.5f : -63.5f);
      std::vector<Group> groups(rows * GroupsInRow(depth));
      for (int r = 0; r < rows; ++r) {
        RoundRow(&x[r * depth], depth, rows, &groups[r * kChunkGroups]);
      }
      MultiplyPanel(groups.data(), rows, depth, panel.data(), sums.data());
      for (int i = 0; i < rows * kPanel; ++i) {
        const float* row = &x[i / kPanel * depth];
        if (sums[i] != Expected(row, depth, (const uint8_t*)&panel[i % kPanel])) {
          return std::printf("other bits at %d of %d rows, %d deep\n", i, rows, depth), 1;
        }
      }
    }
  }
}
