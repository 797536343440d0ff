// The matmul kernel: x @ weight.T for any number of rows, with an optional gate and norm before the product,
// and an optional bias and residual after it.
//
// The weights are streamed from memory once. The tokens are processed in panels of up to kPanelTokens. Each
// block of weights is multiplied by every token of a panel while it is in the L1 cache, so a few more tokens
// add arithmetic but no memory traffic.
#pragma once

#include <type_traits>

#include "formats.h"
#include "pool.h"

namespace specjax {
namespace {

constexpr int kPanelTokens = 48;  // The running sums of this many tokens and one block of weights fit in L1.
constexpr int kPanelWidth = kStreams * kTileRows;

// Returns how far ahead to prefetch the weights, when `groups` groups of tokens read each block.
INLINE int prefetch_bytes([[maybe_unused]] int groups) {
#if defined(__AVX512F__) && (__GNUC__ >= 11 || __clang_major__ >= 12)
  // On Zen 4 the longer distance makes a pass over a few tokens lose a fifth of its speed.
  if (groups == 1 && __builtin_cpu_is("amdfam19h")) return 256;
#endif
  return 2048;
}

// One token's activations for one block of weights.
struct FloatInputs {
  float values[kBlock];
};

// The same activations rounded to int8, for the quantised formats.
template <int N>
struct QuantisedInputs {
  int8_t values[N];
  float scale;
  int32_t offset;  // -128 times the sum of the values, which cancels the weights' offset of 128.
};

template <class Fmt>
using Inputs = std::conditional_t<Fmt::kQuantised, QuantisedInputs<Fmt::kInputs>, FloatInputs>;

INLINE void convert(const float* x, FloatInputs& to) { std::memcpy(to.values, x, sizeof to); }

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

// Applies the gate and the norm to a row, converts it, and writes its blocks `stride` apart.
template <class In>
void prepare_row(const LinearArgs& a, int row, In* to, int stride) {
  constexpr int kInputs = sizeof to->values / sizeof to->values[0];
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
  for (int block = 0; block < a.weight.blocks; ++block) convert(ready + block * kInputs, to[block * stride]);
}

// The address of one block of weights, for kColumns vectors of outputs.
struct Columns {
  const uint8_t *data, *scales;
  int64_t data_gap, scale_gap;  // The distance from one stream to the next.
  int ahead, ahead_step;        // The distance from `data` to prefetch at, and its step for each line.

  template <int LaneBytes>
  static INLINE const uint8_t* at(const uint8_t* base, int64_t gap, int column) {
    return base + column * kLanes / kTileRows * gap + column * kLanes % kTileRows * LaneBytes;
  }
};

// Adds the product of the block's weights and inputs[t] to sums[t], for T tokens.
template <class Fmt, int T>
INLINE void multiply_block(const Columns& w, const Inputs<Fmt>* inputs, float (*sums)[kPanelWidth], int first) {
  std::conditional_t<Fmt::kQuantised, I, F> tile[T][kColumns];
  UNROLL for (int t = 0; t < T; ++t) {
    UNROLL for (int c = 0; c < kColumns; ++c) {
      if constexpr (Fmt::kQuantised) {
        tile[t][c] = splat(Dot::kKeepsOffset ? inputs[t].offset : 0);
      } else {
        tile[t][c] = load<F>(&sums[t][first + c * kLanes]);
      }
    }
  }
  const uint8_t *line = w.data, *ahead = w.data + w.ahead;
#pragma GCC unroll 1  // If this is unrolled, GCC shuffles the tile between registers and halves the speed.
  for (int l = 0; l < Fmt::kLines; ++l, line += kLineBytes<Fmt>, ahead += w.ahead_step) {
    UNROLL for (int s = 0; s < kColumns * kLanes / kTileRows; ++s) __builtin_prefetch(ahead + s * w.data_gap);
    UNROLL for (int i = 0; i < kPerLine<Fmt>; ++i) {
      const int input = l * kPerLine<Fmt> + i;
      std::conditional_t<Fmt::kQuantised, Dot, F> weights[kColumns];
      UNROLL for (int c = 0; c < kColumns; ++c) {
        const auto stored = Fmt::weights(Columns::at<Fmt::kLaneBytes>(line, w.data_gap, c), i);
        if constexpr (Fmt::kQuantised) {
          weights[c] = Dot::of(stored);
        } else if constexpr (Fmt::kScaleBytes > 0) {
          weights[c] = stored * Fmt::scales(Columns::at<Fmt::kScaleBytes>(w.scales, w.scale_gap, c));
        } else {
          weights[c] = stored;
        }
      }
      UNROLL for (int t = 0; t < T; ++t) {
        UNROLL for (int c = 0; c < kColumns; ++c) {
          if constexpr (Fmt::kQuantised) {
            tile[t][c] = weights[c].add(tile[t][c], splat(load<int32_t>(inputs[t].values + 4 * input)));
          } else {
            tile[t][c] = fma(weights[c], splat(inputs[t].values[input]), tile[t][c]);
          }
        }
      }
    }
  }
  UNROLL for (int c = 0; c < kColumns; ++c) {
    if constexpr (Fmt::kQuantised) {
      const uint8_t* stored = Columns::at<Fmt::kScaleBytes>(w.scales, w.scale_gap, c);
      const F scales = Fmt::scales(stored);
      [[maybe_unused]] F shortfalls;
      if constexpr (Fmt::kZeroPoints) shortfalls = Fmt::shortfalls(stored) * (-1.0f / 128);
      UNROLL for (int t = 0; t < T; ++t) {
        float* sum = &sums[t][first + c * kLanes];
        F products = to_float(tile[t][c]);
        // Every term here is an integer below 2 ** 24, so nothing is rounded.
        if constexpr (Fmt::kZeroPoints) products = fma(shortfalls, to_float(splat(inputs[t].offset)), products);
        store(sum, fma(products, scales * inputs[t].scale, load<F>(sum)));
      }
    } else {
      UNROLL for (int t = 0; t < T; ++t) store(&sums[t][first + c * kLanes], tile[t][c]);
    }
  }
}

// Multiplies tile `tile` of each stream by `tokens` rows from `row` on. Stream s is the s-th quarter of the
// matrix, so consecutive calls continue each stream where it stopped.
template <class Fmt>
void multiply_panel(const LinearArgs& a, int tile, int row, int tokens, const Inputs<Fmt>* inputs) {
  const Matrix& m = a.weight;
  const Scales<Fmt> scales(m);
  const int64_t stream_tiles = m.tiles / kStreams, stream_blocks = stream_tiles * m.blocks;
  alignas(64) float sums[kPanelTokens][kPanelWidth];
  std::memset(sums, 0, tokens * sizeof sums[0]);

  // Each group of tokens does a part of the prefetching, which keeps the memory busy throughout.
  const int groups = divide_up(tokens, kTokens), group_size = divide_up(tokens, groups);
  const int ahead = prefetch_bytes(groups), ahead_step = divide_up(kLineBytes<Fmt>, groups);
  for (int block = 0; block < m.blocks; ++block, inputs += tokens) {
    for (int first = 0; first < kPanelWidth; first += kColumns * kLanes) {
      const int64_t own_tile = first / kTileRows * stream_tiles + tile;
      Columns w{m.data + (own_tile * m.blocks + block) * kBlockBytes<Fmt>, scales.of_block(own_tile, block),
                stream_blocks * kBlockBytes<Fmt>, stream_tiles * scales.tile_bytes, ahead, ahead_step};
      if constexpr (Fmt::kScaleBytes > 0) {
        UNROLL for (int s = 0; s < kColumns * kLanes / kTileRows; ++s) {
          __builtin_prefetch(w.scales + s * w.scale_gap + 8 * scales.kGroupBytes);
        }
      }
      for (int t = 0; t < tokens; t += group_size, w.ahead += ahead_step * Fmt::kLines) {
        with_count(min(group_size, tokens - t), [&](auto count) __attribute__((always_inline)) {
          multiply_block<Fmt, count.value>(w, inputs + t, sums + t, first);
        });
      }
    }
  }

  for (int t = 0; t < tokens; ++t) {
    for (int first = 0; first < kPanelWidth; first += kLanes) {
      const int output = (first / kTileRows * stream_tiles + tile) * kTileRows + first % kTileRows;
      const int left = m.outputs - output;
      const int64_t at = int64_t{row + t} * m.outputs + output;
      F y = load<F>(&sums[t][first]);
      if constexpr (Fmt::kRowScales) y *= scales.of_rows(output / kTileRows, first % kTileRows);
      if (a.bias) y += load_first(a.bias + output, left);
      if (a.residual) y += load_first(a.residual + at, left);
      store_first(a.out + at, left, y);
    }
  }
}

template <class Fmt>
void linear_in(const LinearArgs& a) {
  const int64_t blocks = a.weight.blocks;
  const int panels = divide_up(a.rows, kPanelTokens);
  const int panel_size = min(round_up(divide_up(a.rows, panels), kTokens), kPanelTokens);
  // The inputs are stored as [panel, block, token], the order in which multiply_panel reads them.
  auto* inputs = static_cast<Inputs<Fmt>*>(scratch(Scope::kCall, a.rows * blocks * sizeof(Inputs<Fmt>)));
  parallel_for(a.rows, [&](int row) {
    const int first = row - row % panel_size;
    prepare_row(a, row, inputs + first * blocks + (row - first), min(panel_size, a.rows - first));
  });
  parallel_for(a.weight.tiles / kStreams * panels, [&](int item) {
    const int first = item % panels * panel_size;
    multiply_panel<Fmt>(a, item / panels, first, min(panel_size, a.rows - first), inputs + first * blocks);
  });
}

void linear(const LinearArgs& a) {
  if (a.rows > 0) with_format(a.weight.format, [&](auto format) { linear_in<decltype(format)>(a); });
}

}  // namespace
}  // namespace specjax
