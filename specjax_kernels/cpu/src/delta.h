// Gated DeltaNet, computed one position after another. reference/delta.py explains the state.
#pragma once

#include "kernels.h"
#include "pool.h"
#include "vector_math.h"

namespace specjax {
namespace {

// Returns a position's inputs, from this pass or from the history.
INLINE const float* delta_inputs(const DeltaArgs& a, int64_t slot, int position) {
  const int64_t offset = position - (a.lengths[slot] - a.counts[slot]), width = a.channels + 2 * a.heads;
  return offset >= 0 ? a.x + (a.starts[slot] + offset) * width : a.history + (slot * a.ring + position % a.ring) * width;
}

// Writes silu of the convolution for `count` channels from `first` on, and returns the sum of their squares.
INLINE float convolve(const DeltaArgs& a, int slot, int position, int first, int count, float* to) {
  std::memset(to, 0, count * sizeof(float));
  for (int tap = max(a.tap_count - 1 - position, 0); tap < a.tap_count; ++tap) {
    const float* x = delta_inputs(a, slot, position + tap + 1 - a.tap_count) + first;
    const float* weights = a.taps + tap * a.channels + first;
    for (int i = 0; i < count; i += kLanes) store(to + i, fma(load<F>(x + i), load<F>(weights + i), load<F>(to + i)));
  }
  F squares{};
  for (int i = 0; i < count; i += kLanes) {
    const F sum = load<F>(to + i), y = sum / (1.0f + exp(-sum));
    store(to + i, y);
    squares = fma(y, y, squares);
  }
  return sum_lanes(squares);
}

// Runs one head of one sequence from its first unsettled position to its last position. Positions from
// `settles` on update a spare copy of the state matrix, so the stored matrix never holds a draft.
void run_head(const DeltaArgs& a, int slot, int head) {
  const int dim = a.dim, wide = a.value_dim, key_channels = (a.channels - a.heads * wide) / 2;
  const int first_key = head / (a.heads * dim / key_channels) * dim;
  auto* q = static_cast<float*>(scratch(Scope::kItem, (2 * dim + 3 * wide + dim * wide) * sizeof(float)));
  float *k = q + dim, *v = k + dim, *recalled = v + wide, *result = recalled + wide, *spare = result + wide;
  float* const stored = a.matrices + (int64_t{slot} * a.heads + head) * dim * wide;
  if (a.settled[slot] == 0) std::memset(stored, 0, dim * wide * sizeof(float));

  const float* from = stored;
  for (int position = a.settled[slot]; position < a.lengths[slot]; ++position) {
    const float q_scale = 1 / __builtin_sqrtf((convolve(a, slot, position, first_key, dim, q) + 1e-6f) * dim);
    const float k_scale = 1 / __builtin_sqrtf(convolve(a, slot, position, key_channels + first_key, dim, k) + 1e-6f);
    convolve(a, slot, position, 2 * key_channels + head * wide, wide, v);
    const float* gates = delta_inputs(a, slot, position) + a.channels + head;
    const float strength = 1 / (1 + __builtin_expf(-gates[0])), step = gates[a.heads] + a.biases[head];
    const float decay = __builtin_expf(a.rates[head] * (step > 20 ? step : __builtin_log1pf(__builtin_expf(step))));

    std::memset(recalled, 0, 2 * wide * sizeof(float));  // This also clears `result`, which follows it.
    for (int i = 0; i < dim; ++i) {
      const F key = splat(k[i] * k_scale);
      for (int d = 0; d < wide; d += kLanes) store(recalled + d, fma(key, load<F>(from + i * wide + d), load<F>(recalled + d)));
    }
    for (int d = 0; d < wide; d += kLanes) store(v + d, (load<F>(v + d) - load<F>(recalled + d) * decay) * strength);
    float* to = position < a.settles[slot] ? stored : spare;
    for (int i = 0; i < dim; ++i) {
      const F key = splat(k[i] * k_scale), query = splat(q[i] * q_scale);
      for (int d = 0; d < wide; d += kLanes) {
        const F cell = fma(key, load<F>(v + d), load<F>(from + i * wide + d) * decay);
        store(to + i * wide + d, cell);
        store(result + d, fma(query, cell, load<F>(result + d)));
      }
    }
    from = to;
    if (const int64_t offset = position - (a.lengths[slot] - a.counts[slot]); offset >= 0) {
      std::memcpy(a.out + ((a.starts[slot] + offset) * a.heads + head) * wide, result, wide * sizeof(float));
    }
  }
}

void delta_net(const DeltaArgs& a) {
  parallel_for(a.heads * a.slots, [&](int item) {
    if (a.counts[item % a.slots] > 0) run_head(a, item % a.slots, item / a.slots);
  });
}

}  // namespace
}  // namespace specjax
