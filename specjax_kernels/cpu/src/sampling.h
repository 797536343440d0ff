// Sampling and log-probabilities without a sort. reference/sampling.py defines the results.
#pragma once

#include "kernels.h"
#include "pool.h"
#include "vector_math.h"

namespace specjax {
namespace {

// MurmurHash3's 32-bit finaliser.
INLINE U scramble(U x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

// Returns the highest threshold such that the logits at or above it have a total weight of `needed` or more.
// Each pass over the logits finds one bit.
template <class Weigh>
float find_threshold(const float* logits, int padded, float needed, const Weigh& weigh) {
  const auto as_float = [](uint32_t order) {
    const uint32_t bits = order >> 31 ? order ^ 0x80000000u : ~order;
    return load<float>(&bits);
  };
  uint32_t found = 0;
  for (uint32_t bit = 1u << 31; bit; bit >>= 1) {
    const float trial = as_float(found | bit);
    F even{}, odd{};
    for (int i = 0; i < padded; i += 2 * kLanes) {
      even += load<F>(logits + i) >= trial ? weigh(i) : F{};
      odd += load<F>(logits + i + kLanes) >= trial ? weigh(i + kLanes) : F{};
    }
    if (sum_lanes(even + odd) >= needed) found |= bit;
  }
  return found ? as_float(found) : -kInfinity;
}

// Returns the threshold at or above which min_p, top_k and top_p keep a logit.
float find_cutoff(const SampleArgs& a, int row, const float* logits, float peak) {
  const float temperature = a.temperature[row];
  const bool by_count = a.top_k[row] > 0 && a.top_k[row] < a.vocab, by_mass = a.top_p[row] < 1;
  float cutoff = peak + temperature * __builtin_logf(a.min_p[row]);
  if (!by_count && !by_mass) return cutoff;

  const int padded = round_up(a.vocab, 2 * kLanes);
  auto* values = static_cast<float*>(scratch(Scope::kItem, 2 * padded * sizeof(float)));
  float* weights = values + padded;
  for (int i = 0; i < padded; i += kLanes) store(values + i, load_first(logits + i, a.vocab - i, -kInfinity));
  if (by_count) cutoff = max(cutoff, find_threshold(values, padded, a.top_k[row], [](int) { return splat(1.0f); }));
  if (by_mass) {
    F total{};
    for (int i = 0; i < padded; i += kLanes) {
      const F x = load<F>(values + i), weight = x >= cutoff ? exp((x - peak) / temperature) : F{};
      store(weights + i, weight);
      total += weight;
    }
    const float needed = a.top_p[row] * sum_lanes(total);
    cutoff = max(cutoff, find_threshold(values, padded, needed, [&](int i) { return load<F>(weights + i); }));
  }
  return min(cutoff, peak);
}

// Returns argmax(logits / temperature + Gumbel noise), computed as an exponential race: token i arrives at
// time E_i / weight_i, with E_i = -log(1 - u_i), and the earliest token wins. Since E_i >= u_i, most tokens
// can be ruled out without taking a logarithm.
int draw(const SampleArgs& a, int row, const float* logits, float peak, float cutoff) {
  const uint32_t* key = a.keys + 2 * row;
  float earliest = 1e30f;
  int winner = 0;
  for (int i = 0; i < a.vocab; i += kLanes) {
    const F x = load_first(logits + i, a.vocab - i, -kInfinity);
    const F weights = x >= cutoff ? exp((x - peak) / a.temperature[row]) : F{};
    const U bits = scramble(scramble((U)(lane_numbers() + i) ^ key[0]) + key[1]);
    const F uniform = min((to_float((I)(bits >> 1)) + 0.5f) * 0x1p-31f, splat(1 - 0x1p-24f));
    if (max_lanes(weights * earliest - uniform) <= 0) continue;
    for (int lane = 0; lane < kLanes; ++lane) {
      const float arrival = -__builtin_log1pf(-uniform[lane]) / weights[lane];
      if (arrival < earliest) earliest = arrival, winner = i + lane;
    }
  }
  return winner;
}

// Returns the first token whose logit equals `value`.
int find_first(const float* logits, int vocab, float value) {
  constexpr int kStretch = 16 * kLanes;
  int i = 0;
  while (i + kStretch < vocab && largest(logits + i, kStretch) != value) i += kStretch;
  while (i + 1 < vocab && logits[i] != value) ++i;
  return i;
}

// Returns the largest logit. A NaN counts as +inf.
float find_peak(const float* logits, int vocab) {
  F peak = splat(-kInfinity);
  for (int i = 0; i < vocab; i += kLanes) {
    const F x = load_first(logits + i, vocab - i, -kInfinity);
    peak = max(peak, x < kInfinity ? x : splat(kInfinity));
  }
  return max_lanes(peak);
}

void sample(const SampleArgs& a) {
  parallel_for(a.rows, [&](int row) {
    const float* logits = a.logits + int64_t{row} * a.vocab;
    const float peak = find_peak(logits, a.vocab);
    if (peak == kInfinity || peak == -kInfinity) {
      a.cutoffs[row] = __builtin_nanf(""), a.tokens[row] = 0;
      return;
    }
    const bool greedy = a.temperature[row] == 0;
    a.cutoffs[row] = greedy ? peak : find_cutoff(a, row, logits, peak);
    a.tokens[row] = greedy ? find_first(logits, a.vocab, peak) : draw(a, row, logits, peak, a.cutoffs[row]);
  });
}

// Computes one row's log-probabilities: those of its given token and of its `top` likeliest tokens.
void score_row(const LogprobsArgs& a, int64_t row) {
  const float* logits = a.logits + row * a.vocab;
  int32_t* ids = a.ids + row * (a.top + 1);
  ids[0] = min(a.tokens[row], a.vocab - 1);
  const float peak = largest(logits, a.vocab), chosen = logits[ids[0]];
  F total{}, above{};
  for (int i = 0; i < a.vocab; i += kLanes) {
    const F x = load_first(logits + i, a.vocab - i, -kInfinity);
    total += exp(x - peak);
    above += x > chosen ? splat(1.0f) : F{};
  }
  a.ranks[row] = 1 + static_cast<int>(sum_lanes(above));

  // An insertion sort into ids[1..]. Most runs of tokens have none that gets in, which one maximum shows.
  constexpr int kRun = 64;
  for (int first = 0, held = 0; first < a.vocab && a.top > 0; first += kRun) {
    const int end = min(first + kRun, a.vocab);
    if (held == a.top && largest(logits + first, end - first) <= logits[ids[held]]) continue;
    for (int token = first; token < end; ++token) {
      if (held == a.top && !(logits[token] > logits[ids[held]])) continue;
      int at = held = min(held + 1, a.top);
      for (; at > 1 && logits[token] > logits[ids[at - 1]]; --at) ids[at] = ids[at - 1];
      ids[at] = token;
    }
  }
  const float normaliser = __builtin_logf(sum_lanes(total));
  for (int i = 0; i <= a.top; ++i) a.logprobs[row * (a.top + 1) + i] = logits[ids[i]] - peak - normaliser;
}

void logprobs(const LogprobsArgs& a) {
  int rows = a.rows;
  while (rows > 0 && a.tokens[rows - 1] < 0) --rows;
  parallel_for(rows, [&](int row) {
    if (a.tokens[row] >= 0) score_row(a, row);
  });
}

}  // namespace
}  // namespace specjax
