// Attention over the paged KV cache, and the writes to that cache.
//
// The cache starts uninitialised. That is safe because keys past a sequence's end are read but masked, and
// values past its end are never read.
#pragma once

#include "kernels.h"
#include "pool.h"
#include "vector_math.h"

namespace specjax {
namespace {

constexpr int kQueryRows = 24;  // The (token, query head) pairs that share one read of a KV head's pages.
constexpr int kSpan = kColumns * kLanes;  // The positions or value columns in a register tile.
static_assert(kSpan % kPage == 0);

INLINE F load_cached(const float* from) { return load<F>(from); }
INLINE F load_cached(const Half* from) { return load_half(from); }
INLINE void put(float& to, float x) { to = x; }
INLINE void put(Half& to, float x) { to = to_half(min(max(x, -65504.0f), 65504.0f)); }

template <class Stored>
void write_head(const WriteArgs& a, int head) {
  const int dim = a.cache.dim, value_dim = a.cache.value_dim;
  for (int64_t row = 0; row < a.rows; ++row) {
    if (a.places[row] < 0) continue;
    const int64_t page = (int64_t{a.places[row] / kPage} * a.cache.kv_heads + head) * kPage;
    const int64_t offset = a.places[row] % kPage, from = row * a.cache.kv_heads + head;
    Stored* keys = static_cast<Stored*>(a.cache.keys) + page * dim + offset;
    Stored* values = static_cast<Stored*>(a.cache.values) + (page + offset) * value_dim;
    for (int d = 0; d < dim; ++d) put(keys[d * kPage], a.k[from * dim + d]);
    for (int d = 0; d < value_dim; ++d) put(values[d], a.v[from * value_dim + d]);
  }
}

void write_cache(const WriteArgs& a) {
  parallel_for(a.cache.kv_heads,
               [&](int head) { a.cache.half ? write_head<Half>(a, head) : write_head<float>(a, head); });
}

// The cached keys and values of one KV head of one sequence.
template <class Stored>
struct HeadPages {
  const Stored *keys, *values;
  const int32_t* table;
  int64_t page_step;  // The distance from one page to the next, in positions.
  int last_page, dim, value_dim, query_dim;

  INLINE int64_t find(int position) const { return table[min(position / kPage, last_page)] * page_step; }
  INLINE const Stored* key_page(int position) const { return keys + find(position) * dim; }
  INLINE const Stored* value_page(int position) const { return values + find(position) * value_dim; }
};

// Computes scores[t][start .. start + kSpan) = q[t] . keys, for T rows.
template <int T, class Stored>
INLINE void score_span(const HeadPages<Stored>& pages, int start, const float* q, float* scores, int stride) {
  const Stored *keys[kColumns], *next[kColumns];
  UNROLL for (int c = 0; c < kColumns; ++c) {
    const int position = start + c * kLanes;
    keys[c] = pages.key_page(position) + position % kPage;
    // Each span prefetches the next span's keys. The last span prefetches the first values instead.
    next[c] = (position + kSpan) / kPage <= pages.last_page ? pages.key_page(position + kSpan) : pages.value_page(c * kLanes);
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

// Adds weights[t] . values to sums[t][first .. first + kSpan), over positions start .. end of one page.
template <int T, class Stored>
INLINE void mix_page(const HeadPages<Stored>& pages, int start, int end, int first, const float* weights,
                     int stride, float* sums) {
  int columns[kColumns];  // A head narrower than the tile repeats its last vector.
  F tile[T][kColumns];
  UNROLL for (int c = 0; c < kColumns; ++c) {
    columns[c] = min(first + c * kLanes, pages.value_dim - kLanes);
    UNROLL for (int t = 0; t < T; ++t) tile[t][c] = load<F>(sums + t * pages.value_dim + columns[c]);
  }
  const Stored* values = pages.value_page(start);
  const Stored* next = pages.value_page(start + 3 * kPage);
  for (int position = start; position < end; ++position, values += pages.value_dim, next += pages.value_dim) {
    F v[kColumns];
    UNROLL for (int c = 0; c < kColumns; ++c) {
      if (c * kLanes * sizeof(Stored) % 64 == 0) __builtin_prefetch(next + columns[c]);
      v[c] = load_cached(values + columns[c]);
    }
    UNROLL for (int t = 0; t < T; ++t) {
      UNROLL for (int c = 0; c < kColumns; ++c) tile[t][c] = fma(splat(weights[t * stride + position]), v[c], tile[t][c]);
    }
  }
  UNROLL for (int t = 0; t < T; ++t) {
    UNROLL for (int c = 0; c < kColumns; ++c) store(sums + t * pages.value_dim + columns[c], tile[t][c]);
  }
}

// Turns scores begin .. end into unnormalised softmax weights and the others into 0. Returns the weights'
// sum, which includes the weight of the score `sink`.
INLINE float soften(float* scores, int begin, int end, int padded, float sink) {
  for (int i = 0; i < begin; ++i) scores[i] = -kInfinity;
  for (int i = end; i < padded; ++i) scores[i] = -kInfinity;
  const float peak = max(largest(scores, padded), sink);
  F total{};
  for (int i = 0; i < padded; i += kLanes) {
    const F weights = exp(load<F>(scores + i) - peak);
    store(scores + i, weights);
    total += weights;
  }
  return sum_lanes(total) + exp(splat(sink - peak))[0];
}

// Computes attention for rows first .. first + kQueryRows of a sequence's (token, query head) pairs on one KV
// head.
template <class Stored>
void attend(const AttentionArgs& a, int slot, int kv_head, int first) {
  const int dim = a.query_dim, value_dim = a.cache.value_dim, group = a.heads / a.cache.kv_heads;
  const int rows = min(kQueryRows, a.counts[slot] * group - first);
  const int oldest = a.lengths[slot] - a.counts[slot];
  // Positions count from the first page that any of the rows sees.
  const int skipped = max(oldest + first / group - a.window + 1, 0) / kPage * kPage;
  const auto position = [&](int row) { return oldest + (first + row) / group - skipped; };
  const auto end = [&](int row) { return min(position(row) + (a.causal ? 1 : a.window), a.lengths[slot] - skipped); };
  const auto place = [&](int row) {
    const int64_t token = a.starts[slot] + (first + row) / group;
    return token * a.heads + kv_head * group + (first + row) % group;
  };
  const int length = end(rows - 1), stride = round_up(length, kSpan) + kPage;
  const HeadPages<Stored> pages{static_cast<const Stored*>(a.cache.keys) + kv_head * kPage * a.cache.dim,
                                static_cast<const Stored*>(a.cache.values) + kv_head * kPage * value_dim,
                                a.table + int64_t{slot} * a.table_width + skipped / kPage,
                                int64_t{a.cache.kv_heads} * kPage,
                                (length - 1) / kPage,
                                a.cache.dim,
                                value_dim,
                                dim};

  auto* q = static_cast<float*>(scratch(Scope::kItem, rows * (dim + value_dim + stride) * sizeof(float)));
  float *sums = q + rows * dim, *scores = sums + rows * value_dim, totals[kQueryRows];
  std::memset(sums, 0, rows * value_dim * sizeof(float));
  for (int row = 0; row < rows; ++row) {
    for (int d = 0; d < dim; d += kLanes) store(q + row * dim + d, load<F>(a.q + place(row) * dim + d) * a.scale);
  }
  for (int start = 0; start < length; start += kSpan) {
    for (int row = 0; row < rows; row += kTokens) {
      with_count(rows - row, [&](auto count) {
        score_span<count.value>(pages, start, q + row * dim, scores + row * stride, stride);
      });
    }
  }
  if (dim > pages.dim) score_values(pages, length, rows, q, scores, stride);
  for (int row = 0; row < rows; ++row) {
    const float sink = a.sinks ? a.sinks[place(row) % a.heads] : -kInfinity;
    totals[row] = soften(scores + row * stride, position(row) - a.window + 1, end(row), round_up(length, kLanes), sink);
  }
  for (int start = 0; start < length; start += kPage) {
    for (int row = 0; row < rows; row += kTokens) {
      for (int d = 0; d < value_dim; d += kSpan) {
        with_count(rows - row, [&](auto count) {
          mix_page<count.value>(pages, start, min(start + kPage, length), d, scores + row * stride, stride,
                                sums + row * value_dim);
        });
      }
    }
  }
  for (int row = 0; row < rows; ++row) {
    float* out = a.out + place(row) * value_dim;
    for (int d = 0; d < value_dim; d += kLanes) store(out + d, load<F>(sums + row * value_dim + d) / totals[row]);
  }
}

void attention(const AttentionArgs& a) {
  struct Tile {
    int slot, first;
  };
  const int group = a.heads / a.cache.kv_heads;
  int count = 0;
  for (int slot = 0; slot < a.slots; ++slot) count += divide_up(a.counts[slot] * group, kQueryRows);
  auto* tiles = static_cast<Tile*>(scratch(Scope::kCall, count * sizeof(Tile)));
  for (int slot = 0, i = 0; slot < a.slots; ++slot) {
    for (int first = 0; first < a.counts[slot] * group; first += kQueryRows) tiles[i++] = {slot, first};
  }
  parallel_for(count * a.cache.kv_heads, [&](int item) {
    const auto [slot, first] = tiles[item % count];
    a.cache.half ? attend<Half>(a, slot, item / count, first) : attend<float>(a, slot, item / count, first);
  });
}

}  // namespace
}  // namespace specjax
