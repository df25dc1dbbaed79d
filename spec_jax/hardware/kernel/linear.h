// Products of a few rows with large matrices, reading each weight from memory once.
//
// Every output is summed over depth in order, so a row gives the same bits alone or among others,
// on any number of threads.
#pragma once

#include <algorithm>
#include <vector>

#include "activation.h"
#include "pool.h"
#include "read_ahead.h"
#include "scratch.h"
#include "staging.h"

namespace spec_jax {

constexpr int kBatchRows = 192;  // Rows that share one reading of the weights.

// In the order of their names in hardware/backend.py.
enum class Format { kFloat32, kBFloat16, kInt8, kFloat16 };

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

// Turns one panel's sums into outputs. `product` is a copy, so that the compiler need not read its
// fields again after each store.
template <Activation kActivation>
void Finish(const Product product, int64_t first, const Staged& x, const float* sums) {
  const int64_t columns = std::min<int64_t>(kPanel, product.columns - first);
  for (int r = 0; r < x.count; ++r, sums += kPanel) {
    for (int64_t c = 0; c < columns; c += kLanes) {
      const int64_t column = first + c, left = columns - c;
      const int64_t at = x.rows[r] * product.stride + column;
      Floats y = Load(sums + c);
      if (product.scales) y *= Load(product.scales + column, left);
      if (product.bias) y += Load(product.bias + column, left);
      y = Activate(y, kActivation);
      if (product.residual) y += Load(product.residual + at, left);
      Store(product.output + at, y, left);
    }
  }
}

// `job` tells this call of Linear from others.
inline void ComputePanel(const void* job, const Product& product, int64_t panel, const Staged& x) {
  static thread_local Scratch scratch;
  float* sums = scratch.Reserve(x.count * kPanel);
  const int64_t first = panel * kPanel;
  const float* residual = product.residual ? product.residual + first : nullptr;
  RowPrefetcher outputs{product.output + first, residual, product.stride, x.rows, x.rows + x.count};
  const auto multiply = [&](auto* rows, auto* weights) {
    if (!x.terms) {
      ReadAhead::OfThisThread().Reading(job, weights);
      return MultiplyPanel(rows, x.count, x.depth, weights, sums, outputs);
    }
    outputs.SpreadOver(x.count);
    for (int r = 0; r < x.count; ++r, outputs.Step()) {
      MultiplyTerms(x.terms + r * x.depth, x.term_counts[r], x.depth, weights, sums + r * kPanel);
    }
  };
  const void* panels = product.panels;
  const int64_t at = first * x.depth;
  switch (product.format) {
    case Format::kFloat32: multiply(x.floats, static_cast<const float*>(panels) + at); break;
    case Format::kBFloat16: multiply(x.floats, static_cast<const BFloat16*>(panels) + at); break;
    case Format::kFloat16: multiply(x.floats, static_cast<const Float16*>(panels) + at); break;
    case Format::kInt8:
      multiply(x.groups, static_cast<const Quad*>(panels) + first * CeilDiv(x.depth, 4));
  }
  static constexpr decltype(&Finish<Activation::kNone>) kFinishes[] = {
      Finish<Activation::kNone>, Finish<Activation::kRelu>, Finish<Activation::kGelu>,
      Finish<Activation::kSilu>, Finish<Activation::kExactGelu>};
  kFinishes[int(product.activation)](product, first, x, sums);
}

// Several products of the same input make one job. Either all their weights are int8, or none are.
inline void Linear(Pool& pool, const Input& input, const std::vector<Product>& products) {
  std::vector<int64_t> live, dead;
  for (int64_t row = 0; row < input.rows; ++row) (input.live[row] ? live : dead).push_back(row);
  int64_t panels = 0;
  for (const Product& product : products) panels += CeilDiv(product.columns, kPanel);
  pool.Run(dead.size(), kMoveCost * dead.size() * panels * kPanel, [&](int64_t i) {
    for (const Product& p : products) std::fill_n(p.output + dead[i] * p.stride, p.columns, 0.f);
  });

  const int64_t total = live.size(), batches = CeilDiv(total, kBatchRows);
  for (int64_t batch = 0; batch < batches; ++batch) {
    const int64_t first = total * batch / batches;
    const int count = total * (batch + 1) / batches - first;
    const bool rounded = products[0].format == Format::kInt8;
    const Staged x = Stage(pool, input, live.data() + first, count, rounded);
    pool.Run(panels, panels * kPanel * input.depth * count, [&](int64_t panel) {
      const Product* product = products.data();
      for (; panel >= CeilDiv(product->columns, kPanel); ++product) {
        panel -= CeilDiv(product->columns, kPanel);
      }
      ComputePanel(products[0].panels, *product, panel, x);
    });
  }
}

}  // namespace spec_jax
