// The steps of attention with dot products of bfloat16 pairs, at twice the rate of float32.
//
// Queries, keys, values and softmax weights are rounded to bfloat16, and the sums are float32. A pair is two
// neighbouring dimensions of a key, or two neighbouring positions of the values.
#pragma once

#include "float_attention.h"

namespace specjax {
namespace {

constexpr int kPairs = kMixed / 2;  // The pairs that are converted at a time.

// For T rows, adds the products of `count` pairs in `left` and in `right` to `sums`, or replaces `sums` with
// them. The rows of `left` and of `sums` lie `stride` and `sum_stride` floats apart.
template <int T, bool Adds>
NOINLINE void multiply_pairs(const float* left, int64_t stride, const U (*right)[kColumns], int count, float* sums,
                             int64_t sum_stride, const int (&columns)[kColumns]) {
  F tile[T][kColumns];
  UNROLL for (int t = 0; t < T; ++t) {
    UNROLL for (int c = 0; c < kColumns; ++c) tile[t][c] = Adds ? load<F>(sums + t * sum_stride + columns[c]) : F{};
  }
  int i = 0;
  do {
    UNROLL for (int t = 0; t < T; ++t) {
      const U pair = (U)splat(load<int32_t>(left + t * stride + i));
      UNROLL for (int c = 0; c < kColumns; ++c) tile[t][c] = dot_pairs(tile[t][c], right[i][c], pair);
    }
  } while (++i < count);
  UNROLL for (int t = 0; t < T; ++t) {
    UNROLL for (int c = 0; c < kColumns; ++c) store(sums + t * sum_stride + columns[c], tile[t][c]);
  }
}

// Computes e^x to within 1.2e-4, which is well below the rounding of bfloat16. The result for -inf is 0.
INLINE F rough_exp(F x) {
  const F power = max(x * 1.44269504f, splat(-200.0f)), whole = _mm512_roundscale_ps(power, _MM_FROUND_NO_EXC);
  const F rest = power - whole;
  const F series = fma(fma(fma(splat(0.0550089f), rest, splat(0.242211f)), rest, splat(0.693283f)), rest, splat(1.0f));
  return _mm512_scalef_ps(series, whole);
}

struct PairedSteps {
  using Stored = Half;
  static constexpr int kRows = 48;  // More rows than in float32 share the work of converting the cache.

  // The queries are converted in place.
  static INLINE void score(const HeadPages<Half>& pages, const Work& w) {
    const int dim = pages.dim, columns[kColumns] = {0, kLanes, 2 * kLanes, 3 * kLanes};
    for (int i = 0; i < w.rows * dim; i += kLanes) store(w.q + i / 2, to_bfloat16(load<F>(w.q + i)));
    U keys[kPairs][kColumns];
    for (int start = 0; start < w.length; start += kSpan) {
      for (int first = 0; first < dim; first += 2 * kPairs) {
        const int count = min(kPairs, (dim - first) / 2);
        const Half *from[kColumns], *next[kColumns];
        UNROLL for (int c = 0; c < kColumns; ++c) {
          from[c] = pages.key_page(start + c * kPage) + first * kPage;
          next[c] = pages.after_keys(start + c * kPage, kSpan) + first * kPage;
        }
        for (int i = 0; i < count; ++i) {
          UNROLL for (int c = 0; c < kColumns; ++c) {
            __builtin_prefetch(next[c] + 2 * i * kPage);
            keys[i][c] = interleave(load_half(from[c] + 2 * i * kPage), load_half(from[c] + (2 * i + 1) * kPage));
          }
        }
        for (int row = 0; row < w.rows; row += kTokens) {
          with_count(w.rows - row, [&](auto rows) {
            const auto multiply = first ? multiply_pairs<rows.value, true> : multiply_pairs<rows.value, false>;
            multiply(w.q + (row * dim + first) / 2, dim / 2, keys, count, w.scores + row * w.stride + start, w.stride, columns);
          });
        }
      }
    }
  }

  // The weights take the first half of their scores' place.
  static INLINE float soften(float* scores, int padded, float peak) {
    F total{};
    for (int i = 0; i < padded; i += 2 * kLanes) {
      const F low = rough_exp(load<F>(scores + i) - peak), high = rough_exp(load<F>(scores + i + kLanes) - peak);
      store(scores + i / 2, to_pairs(low, high));
      total = total + low + high;
    }
    return sum_lanes(total);
  }

  static INLINE void mix(const HeadPages<Half>& pages, const Work& w) {
    const int width = pages.value_dim;
    U values[kPairs][kColumns];
    for (int start = 0; start < w.length; start += kMixed) {
      const int end = min(start + kMixed, w.length);
      for (int first = 0; first < width; first += kSpan) {
        int columns[kColumns];  // A head narrower than the tile repeats its last vector.
        UNROLL for (int c = 0; c < kColumns; ++c) columns[c] = min(first + c * kLanes, width - kLanes);
        for (int page = start; page < end; page += kPage) {
          const Half *from = pages.value_page(page), *next = pages.value_page(page + kMixed);
          for (int at = page; at < min(page + kPage, end); at += 2, from += 2 * width, next += 2 * width) {
            UNROLL for (int c = 0; c < kColumns; ++c) {
              __builtin_prefetch(next + c % 2 * width + columns[c - c % 2]);
              const F second = at + 1 < end ? load_half(from + width + columns[c]) : F{};
              values[(at - start) / 2][c] = interleave(load_half(from + columns[c]), second);
            }
          }
        }
        for (int row = 0; row < w.rows; row += kTokens) {
          with_count(w.rows - row, [&](auto rows) {
            multiply_pairs<rows.value, true>(w.scores + row * w.stride + start / 2, w.stride, values,
                                             divide_up(end - start, 2), w.sums + row * width, width, columns);
          });
        }
      }
    }
  }
};

}  // namespace
}  // namespace specjax
