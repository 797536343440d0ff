// The matmul's activations: a row's gate and norm, and its conversion to the type that the weights multiply.
#pragma once

#include <type_traits>

#include "formats.h"
#include "pool.h"

namespace specjax {
namespace {

// One token's activations for one block of weights.
struct FloatInputs {
  float values[kBlock];
};

// The same activations rounded to bfloat16, for a CPU that multiplies pairs of those.
struct PairedInputs {
  uint16_t values[kBlock];
};

// The same activations rounded to int8, for the quantised formats.
template <int N>
struct QuantisedInputs {
  int8_t values[N];
  float scale;
  int32_t offset;  // -128 times the sum of the values, which cancels the weights' offset of 128.
};

template <class Fmt>
using Inputs = std::conditional_t<Fmt::kQuantised, QuantisedInputs<Fmt::kInputs>,
                                  std::conditional_t<Fmt::kPaired, PairedInputs, FloatInputs>>;

INLINE void convert(const float* x, FloatInputs& to) { std::memcpy(to.values, x, sizeof to); }

#if defined(SPECJAX_avx512bf16)
INLINE void convert(const float* x, PairedInputs& to) { store(to.values, to_pairs(load<F>(x), load<F>(x + kLanes))); }
#endif

template <int N>
INLINE void convert(const float* x, QuantisedInputs<N>& to) {
  F sizes{}, sum{};
  UNROLL for (int i = 0; i < N; i += kLanes) {
    const F v = load<F>(x + i);
    sizes = max(sizes, max((F)((U)v & 0x7fffffffu), (F)((U)(v + neighbour(v)) & 0x7fffffffu)));
  }
  const float peak = max_lanes(sizes), inverse = peak > 1e-30f ? 127 / peak : 0;
  UNROLL for (int i = 0; i < N; i += kLanes) {
    const I steps = round_to_int(load<F>(x + i) * inverse);
    store(to.values + i, __builtin_convertvector(steps, LaneBytes));
    sum += to_float(steps);
  }
  to.scale = peak / 127;
  to.offset = -128 * static_cast<int32_t>(sum_lanes(sum));
}

// Applies the gate and the norm to a row, converts it, and writes its runs of N blocks `stride` apart.
template <class In, int N>
void prepare_row(const LinearArgs& a, int row, In (*to)[N], int stride) {
  constexpr int kInputs = std::extent_v<decltype(In::values)>;
  const int width = a.weight.inputs, padded = a.weight.blocks * kInputs;
  auto* ready = static_cast<float*>(scratch(Scope::kItem, padded * sizeof(float)));
  const float* x = a.x + int64_t{row} * width * (a.gated ? 2 : 1);
  if (a.gated) {
    for (int i = 0; i < width; i += kLanes) {
      const F gate = load_first(x + i, width - i);
      store(ready + i, gate / (1.0f + exp(-gate)) * load_first(x + width + i, width - i));
    }
  } else {
    std::memcpy(ready, x, width * sizeof(float));
  }
  if (a.norm) normalise(ready, a.norm, a.eps, width, ready);
  std::memset(ready + width, 0, (padded - width) * sizeof(float));
  for (int block = 0; block < a.weight.blocks; ++block) convert(ready + block * kInputs, to[block / N * stride][block % N]);
}

}  // namespace
}  // namespace specjax
