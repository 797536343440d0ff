// Attention over the paged KV cache.
#pragma once

#include "float_attention.h"

#if defined(SPECJAX_avx512bf16)
#include "paired_attention.h"
#endif

namespace specjax {
namespace {

// Computes attention for rows first .. first + Steps::kRows of a sequence's (token, query head) pairs on one
// KV head.
template <class Steps>
void attend(const AttentionArgs& a, int slot, int kv_head, int first) {
  using Stored = typename Steps::Stored;
  const int dim = a.query_dim, value_dim = a.cache.value_dim, group = a.heads / a.cache.kv_heads;
  const int rows = min(Steps::kRows, a.counts[slot] * group - first);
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
  float *sums = q + rows * dim, *scores = sums + rows * value_dim, totals[Steps::kRows];
  std::memset(sums, 0, rows * value_dim * sizeof(float));
  for (int row = 0; row < rows; ++row) {
    for (int d = 0; d < dim; d += kLanes) store(q + row * dim + d, load<F>(a.q + place(row) * dim + d) * a.scale);
  }
  const Work work{rows, length, stride, q, scores, sums};
  Steps::score(pages, work);
  for (int row = 0, padded = round_up(length, 2 * kLanes); row < rows; ++row) {
    float* own = scores + row * stride;
    for (int i = 0, begin = position(row) - a.window + 1; i < begin; ++i) own[i] = -kInfinity;
    for (int i = end(row); i < padded; ++i) own[i] = -kInfinity;
    const float sink = a.sinks ? a.sinks[place(row) % a.heads] : -kInfinity, peak = max(largest(own, padded), sink);
    totals[row] = Steps::soften(own, padded, peak) + exp(splat(sink - peak))[0];
  }
  Steps::mix(pages, work);
  for (int row = 0; row < rows; ++row) {
    float* out = a.out + place(row) * value_dim;
    for (int d = 0; d < value_dim; d += kLanes) store(out + d, load<F>(sums + row * value_dim + d) / totals[row]);
  }
}

template <class Steps>
void attend_all(const AttentionArgs& a) {
  struct Tile {
    int slot, first;
  };
  const int group = a.heads / a.cache.kv_heads;
  int count = 0;
  for (int slot = 0; slot < a.slots; ++slot) count += divide_up(a.counts[slot] * group, Steps::kRows);
  auto* tiles = static_cast<Tile*>(scratch(Scope::kCall, count * sizeof(Tile)));
  for (int slot = 0, i = 0; slot < a.slots; ++slot) {
    for (int first = 0; first < a.counts[slot] * group; first += Steps::kRows) tiles[i++] = {slot, first};
  }
  parallel_for(count * a.cache.kv_heads, [&](int item) {
    const auto [slot, first] = tiles[item % count];
    attend<Steps>(a, slot, item / count, first);
  });
}

void attention(const AttentionArgs& a) {
#if defined(SPECJAX_avx512bf16)
  if (a.may_round && a.cache.half && a.query_dim == a.cache.dim) return attend_all<PairedSteps>(a);
#endif
  a.cache.half ? attend_all<FloatSteps<Half>>(a) : attend_all<FloatSteps<float>>(a);
}

}  // namespace
}  // namespace specjax
