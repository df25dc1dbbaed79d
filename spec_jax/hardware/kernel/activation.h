// The functions that may follow a product.
#pragma once

#include "simd.h"

namespace spec_jax {

// In the order of their names in hardware/backend.py.
enum class Activation { kNone, kRelu, kGelu, kSilu, kExactGelu };

// The normal distribution's cumulative function. Its tail is erfc(|x| / √2) / 2, from the Chebyshev
// fit in Numerical Recipes, whose relative error is below 1.2e-7.
INLINE Floats NormalCdf(Floats x) {
  const Floats z = (x < 0.f ? -x : x) * 0.70710678f, t = 1.f / (1.f + 0.5f * z);
  Floats series = Splat(0.17087277f);
  UNROLL for (float term : {-0.82215223f, 1.48851587f, -1.13520398f, 0.27886807f, -0.18628806f,
                            0.09678418f, 0.37409196f, 1.00002368f, -1.26551223f}) {
    series = MultiplyAdd(series, t, Splat(term));
  }
  const Floats tail = 0.5f * t * Exp(MultiplyAdd(-z, z, series));
  return x < 0.f ? tail : 1.f - tail;
}

INLINE Floats Activate(Floats x, Activation activation) {
  switch (activation) {
    case Activation::kRelu:
      return x < 0.f ? Floats{} : x;
    case Activation::kGelu:  // The tanh form: (1 + tanh u) / 2 is the sigmoid of 2u.
      return x / (1.f + Exp(-1.59576912f * (x + 0.044715f * x * x * x)));
    case Activation::kSilu:
      return x / (1.f + Exp(-x));
    case Activation::kExactGelu:
      return x * NormalCdf(x);
    default:
      return x;
  }
}

}  // namespace spec_jax
