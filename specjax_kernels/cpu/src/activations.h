// The matmul's activations: a row's gate and norm, and its conversion to the type that the weights multiply.
#pragma once

#include <initializer_list>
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

// Each `convert` takes `count` blocks, at most kLanes, and writes block i to to(i). Its last argument only
// selects the type.
template <class To>
INLINE void convert(const float* x, int count, const To& to, FloatInputs*) {
  for (int i = 0; i < count; ++i) std::memcpy(to(i).values, x + i * kBlock, sizeof(FloatInputs));
}

#if defined(SPECJAX_avx512bf16)
template <class To>
INLINE void convert(const float* x, int count, const To& to, PairedInputs*) {
  for (int i = 0; i < count; ++i, x += kBlock) store(to(i).values, to_pairs(load<F>(x), load<F>(x + kLanes)));
}
#endif

// Each block's scale and sum are computed in a lane of their own.
template <class To, int N>
INLINE void convert(const float* x, int count, const To& to, QuantisedInputs<N>*) {
  F each[kLanes] = {};
  for (int block = 0; block < count; ++block) {
    F sizes{};
    UNROLL for (int i = 0; i < N; i += kLanes) {
      const F v = load<F>(x + block * N + i);
      sizes = max(sizes, max((F)((U)v & 0x7fffffffu), (F)((U)(v + neighbour(v)) & 0x7fffffffu)));
    }
    each[block] = sizes;
  }
  const F peaks = fold_each(each, [](F a, F b) { return max(a, b); });
  const F inverses = peaks > 1e-30f ? 127 / peaks : F{}, scales = peaks / 127;
  for (int block = 0; block < count; ++block) {
    F sum{};
    UNROLL for (int i = 0; i < N; i += kLanes) {
      const I steps = round_to_int(load<F>(x + block * N + i) * inverses[block]);
      store(to(block).values + i, __builtin_convertvector(steps, LaneBytes));
      sum += to_float(steps);
    }
    each[block] = sum;
  }
  const I offsets = -128 * __builtin_convertvector(fold_each(each, [](F a, F b) { return a + b; }), I);
  for (int block = 0; block < count; ++block) to(block).scale = scales[block], to(block).offset = offsets[block];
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
      for (const float* half : {x, x + width}) __builtin_prefetch(half + i + 16 * kLanes);
      store(ready + i, gate / (1.0f + exp(-gate)) * load_first(x + width + i, width - i));
    }
  } else if (!a.norm) {
    std::memcpy(ready, x, width * sizeof(float));
  }
  if (a.norm) normalise(a.gated ? ready : x, a.norm, a.eps, width, ready);
  std::memset(ready + width, 0, (padded - width) * sizeof(float));
  for (unsigned first = 0, blocks = a.weight.blocks; first < blocks; first += kLanes) {
    const auto place = [=](unsigned i) -> In& { return to[(first + i) / N * stride][(first + i) % N]; };
    convert(ready + first * kInputs, min<int>(kLanes, blocks - first), place, *to);
  }
}

}  // namespace
}  // namespace specjax
