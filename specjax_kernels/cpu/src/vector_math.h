// Arithmetic over the vector type, the same for every instruction set.
#pragma once

#include <utility>

#include "simd.h"

namespace specjax {
namespace {

constexpr float kInfinity = __builtin_inff();

template <class T>
INLINE T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
INLINE T max(T a, T b) {
  return b > a ? b : a;
}

constexpr int divide_up(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return divide_up(a, b) * b; }

INLINE I lane_numbers() {
  I numbers{};
  UNROLL for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

// Combines the two halves of a vector, and then those of the result, until one lane is left.
template <class V, class Combine>
INLINE float fold_lanes(V x, Combine combine) {
  if constexpr (sizeof x == 2 * sizeof(float)) {
    return combine(x[0], x[1]);
  } else {
    typedef float Part __attribute__((vector_size(sizeof(V) / 2)));
    Part halves[2];
    store(halves, x);
    return fold_lanes(combine(halves[0], halves[1]), combine);
  }
}

INLINE float sum_lanes(F x) {
  return fold_lanes(x, [](auto a, auto b) { return a + b; });
}

INLINE float max_lanes(F x) {
  return fold_lanes(x, [](auto a, auto b) { return max(a, b); });
}

using Lanes = std::make_integer_sequence<int, kLanes>;

// Returns every other lane of `a` and then of `b`, from lane First on.
template <int First, int... Lane>
INLINE F every_other(F a, F b, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (2 * Lane + First)...);
#else
  return __builtin_shuffle(a, b, I{(2 * Lane + First)...});
#endif
}

// Folds each of kLanes vectors, and returns the results as one vector. It takes far fewer steps than folding
// them one by one, but in another order.
template <class Combine>
INLINE F fold_each(F (&x)[kLanes], Combine combine) {
  UNROLL for (int count = kLanes / 2; count > 0; count /= 2) {
    UNROLL for (int i = 0; i < count; ++i) {
      const F a = x[2 * i], b = x[2 * i + 1];
      x[i] = combine(every_other<0>(a, b, Lanes{}), every_other<1>(a, b, Lanes{}));
    }
  }
  return x[0];
}

// Loads the first `count` floats at `from`, and sets the remaining lanes to `fill`.
INLINE F load_first(const float* from, int count, float fill = 0) {
  if (count >= kLanes) return load<F>(from);
  F x = splat(fill);
  for (int i = 0; i < count; ++i) x[i] = from[i];
  return x;
}

INLINE void store_first(float* to, int count, F x) {
  if (count >= kLanes) return store(to, x);
  for (int i = 0; i < count; ++i) to[i] = x[i];
}

// Rounds to the nearest integer, for magnitudes under 2^22. The sum has no bits left for a fraction.
INLINE I round_to_int(F x) { return (I)(x + 0x1.8p23f) - (I)splat(0x1.8p23f); }

// Computes e^x to within 2 ulp. The result is exactly 0 below -87.
INLINE F exp(F x) {
  const F bounded = min(max(x, splat(-87.0f)), splat(88.0f));
  const I power = round_to_int(bounded * 1.44269504f);
  // ln 2 is split in two parts, of which the first is short enough for its product to be exact.
  const F rest = fma(to_float(power), splat(-1.42860677e-6f), fma(to_float(power), splat(-0x1.62e4p-1f), bounded));
  constexpr float kTaylor[] = {1 / 720.0f, 1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 0.5f, 1, 1};
  F series = splat(1 / 5040.0f);
  UNROLL for (float term : kTaylor) series = fma(series, rest, splat(term));
  return x < -87.0f ? F{} : series * (F)((power + 127) << 23);
}

INLINE float largest(const float* x, int count) {
  F peak = splat(-kInfinity);
  int i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) peak = max(max(peak, load<F>(x + i)), load<F>(x + i + kLanes));
  for (; i < count; i += kLanes) peak = max(peak, load_first(x + i, count - i, -kInfinity));
  return max_lanes(peak);
}

// Applies an RMS norm to one row.
INLINE void normalise(const float* x, const float* weight, float eps, int width, float* out) {
  F squares{};
  for (int i = 0; i < width; i += kLanes) {
    const F value = load_first(x + i, width - i);
    squares = fma(value, value, squares);
  }
  const float scale = 1 / __builtin_sqrtf(sum_lanes(squares) / width + eps);
  for (int i = 0; i < width; i += kLanes) {
    store_first(out + i, width - i, load_first(x + i, width - i) * scale * load_first(weight + i, width - i));
  }
}

template <int N>
struct Count {
  static constexpr int value = N;
};

// Calls body(Count<count>), so that a register tile's height is known when compiling.
template <int Most = kTokens, class Body>
INLINE void with_count(int count, const Body& body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_count<Most - 1>(count, body);
  }
  body(Count<Most>{});
}

}  // namespace
}  // namespace specjax
