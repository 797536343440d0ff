// The steps of attention in float32: the scores, their softmax, and the weighted sum of the values.
#pragma once

#include "cache.h"

namespace specjax {
namespace {

constexpr int kSpan = kColumns * kLanes;  // The positions or value columns in a register tile.
constexpr int kMixed = 8 * kPage;         // The positions whose values are added up while the sums stay in registers.
static_assert(kSpan % kPage == 0);

// Computes scores[t][start .. start + kSpan) = q[t] . keys, for T rows.
template <int T, class Stored>
NOINLINE void score_span(const HeadPages<Stored>& pages, int start, const float* q, float* scores, int stride) {
  const Stored *keys[kColumns], *next[kColumns];
  UNROLL for (int c = 0; c < kColumns; ++c) {
    const int position = start + c * kLanes;
    keys[c] = pages.key_page(position) + position % kPage;
    next[c] = pages.after_keys(position, kSpan);
  }
  F tile[T][kColumns] = {};
  for (int d = 0; d < pages.dim; ++d) {
    F k[kColumns];
    UNROLL for (int c = 0; c < kColumns; ++c) {
      if (c * kLanes % kPage == 0) __builtin_prefetch(next[c] + d * kPage);
      k[c] = load_cached(keys[c] + d * kPage);
    }
    UNROLL for (int t = 0; t < T; ++t) {
      UNROLL for (int c = 0; c < kColumns; ++c) tile[t][c] = fma(splat(q[t * pages.query_dim + d]), k[c], tile[t][c]);
    }
  }
  UNROLL for (int t = 0; t < T; ++t) {
    UNROLL for (int c = 0; c < kColumns; ++c) store(scores + t * stride + start + c * kLanes, tile[t][c]);
  }
}

// Adds q . value to scores[position], for each of a latent cache's first `length` positions.
template <class Stored>
INLINE void score_values(const HeadPages<Stored>& pages, int length, int rows, const float* q, float* scores, int stride) {
  for (int position = 0; position < length; ++position) {
    const Stored* value = pages.value_page(position) + position % kPage * pages.value_dim;
    for (int row = 0; row < rows; ++row) {
      const float* query = q + row * pages.query_dim + pages.dim;
      F sum{};
      for (int d = 0; d < pages.value_dim; d += kLanes) sum = fma(load<F>(query + d), load_cached(value + d), sum);
      scores[row * stride + position] += sum_lanes(sum);
    }
  }
}

// Adds weights[t] . values to sums[t][first .. first + kSpan), over positions start .. end.
template <int T, class Stored>
NOINLINE void mix_values(const HeadPages<Stored>& pages, int start, int end, int first, const float* weights,
                         int stride, float* sums) {
  int columns[kColumns];  // A head narrower than the tile repeats its last vector.
  F tile[T][kColumns];
  UNROLL for (int c = 0; c < kColumns; ++c) {
    columns[c] = min(first + c * kLanes, pages.value_dim - kLanes);
    UNROLL for (int t = 0; t < T; ++t) tile[t][c] = load<F>(sums + t * pages.value_dim + columns[c]);
  }
  for (int position = start; position < end;) {
    const Stored *values = pages.value_page(position), *next = pages.value_page(position + 3 * kPage);
    for (const int last = min(position + kPage, end); position < last; ++position) {
      F v[kColumns];
      UNROLL for (int c = 0; c < kColumns; ++c) {
        if (c * kLanes * sizeof(Stored) % 64 == 0) __builtin_prefetch(next + columns[c]);
        v[c] = load_cached(values + columns[c]);
      }
      UNROLL for (int t = 0; t < T; ++t) {
        UNROLL for (int c = 0; c < kColumns; ++c) tile[t][c] = fma(splat(weights[t * stride + position]), v[c], tile[t][c]);
      }
      values += pages.value_dim, next += pages.value_dim;
    }
  }
  UNROLL for (int t = 0; t < T; ++t) {
    UNROLL for (int c = 0; c < kColumns; ++c) store(sums + t * pages.value_dim + columns[c], tile[t][c]);
  }
}

// The rows of a `Work` are (token, query head) pairs that share one read of a KV head's pages.
struct Work {
  int rows, length, stride;  // They see `length` positions at most, and their scores lie `stride` apart.
  float *q, *scores, *sums;
};

template <class Cached>
struct FloatSteps {
  using Stored = Cached;
  static constexpr int kRows = 24;

  static INLINE void score(const HeadPages<Stored>& pages, const Work& w) {
    for (int start = 0; start < w.length; start += kSpan) {
      for (int row = 0; row < w.rows; row += kTokens) {
        with_count(w.rows - row, [&](auto count) {
          score_span<count.value>(pages, start, w.q + row * pages.query_dim, w.scores + row * w.stride, w.stride);
        });
      }
    }
    if (pages.query_dim > pages.dim) score_values(pages, w.length, w.rows, w.q, w.scores, w.stride);
  }

  // Turns a row's scores into unnormalised softmax weights, and returns their sum.
  static INLINE float soften(float* scores, int padded, float peak) {
    F total{};
    for (int i = 0; i < padded; i += kLanes) {
      const F weights = exp(load<F>(scores + i) - peak);
      store(scores + i, weights);
      total += weights;
    }
    return sum_lanes(total);
  }

  static INLINE void mix(const HeadPages<Stored>& pages, const Work& w) {
    for (int start = 0; start < w.length; start += kMixed) {
      for (int row = 0; row < w.rows; row += kTokens) {
        for (int d = 0; d < pages.value_dim; d += kSpan) {
          with_count(w.rows - row, [&](auto count) {
            mix_values<count.value>(pages, start, min(start + kMixed, w.length), d, w.scores + row * w.stride, w.stride,
                                    w.sums + row * pages.value_dim);
          });
        }
      }
    }
  }
};

}  // namespace
}  // namespace specjax
