// The matmul kernel: x @ weight.T for any number of rows, with an optional gate and norm before the product,
// and an optional bias and residual after it.
//
// The weights are streamed from memory once. The tokens are processed in panels of up to kPanelTokens. Each
// slab of weights, which is a few blocks deep, is multiplied by every token of a panel while it is in the L1
// cache, so a few more tokens add arithmetic but no memory traffic.
#pragma once

#include "activations.h"

namespace specjax {
namespace {

constexpr int kPanelTokens = 48;  // The running sums of this many tokens and one slab of weights fit in L1.
constexpr int kPanelWidth = kStreams * kTileRows;
constexpr int kSlabBytes = 4096;        // In each stream.
constexpr int kTurnBytes = 1024;        // What a few tokens read of one stream, if they cannot read all at once.
constexpr int kChunkBytes = 256 << 10;  // The weights that stay in L2 while all the panels pass over them.
alignas(64) constexpr float kZeros[kTokens * kPanelWidth] = {};

// Returns how far ahead to prefetch the weights, when `groups` groups of tokens read each slab.
INLINE int prefetch_bytes(int groups) {
#if defined(__AVX512F__) && (__GNUC__ >= 11 || __clang_major__ >= 12)
  // On Zen 4 the longer distance makes a pass over a few tokens lose a fifth of its speed.
  if (groups == 1 && __builtin_cpu_is("amdfam19h")) return 256;
#endif
  return groups == 1 ? 2048 : kSlabBytes;
}

// The blocks in a slab. It is a multiple of those that share a scale.
template <class Fmt>
constexpr int kDepth = kSlabBytes / kBlockBytes<Fmt>;

template <class Fmt>
using SlabInputs = Inputs<Fmt>[kDepth<Fmt>];

// `depth` blocks of the weights, for a few vectors of outputs.
template <class Fmt>
struct Slab {
  const uint8_t *data, *scales;  // Those of the first block.
  int64_t data_gap, scale_gap;   // The distance from one stream to the next.
  int depth, scale_shift;
  int ahead, ahead_step;  // The distance from `data` to prefetch at, and its step for each line.

  static INLINE int64_t offset(int lane_bytes, int64_t gap, int column) {
    return column * kLanes / kTileRows * gap + column * kLanes % kTileRows * lane_bytes;
  }
  INLINE const uint8_t* weights_at(const uint8_t* line, int column) const {
    return line + offset(Fmt::kLaneBytes, data_gap, column);
  }
  INLINE const uint8_t* scales_at(int block, int column) const {
    return scales + (block >> scale_shift) * Scales<Fmt>::kGroupBytes + offset(Fmt::kScaleBytes, scale_gap, column);
  }
  template <int C>
  INLINE void prefetch(const uint8_t* from, int64_t gap) const {
    constexpr int kTiles = divide_up(C * kLanes, kTileRows);
    UNROLL for (int s = 0; s < kTiles; ++s) __builtin_prefetch(from + s * gap);
  }
};

// Adds the product of one block of a float format and each of T tokens to its `sums`. The tokens' inputs lie
// kDepth apart.
template <class Fmt, int T, int C>
INLINE void add_floats(const Slab<Fmt>& w, int block, const uint8_t* line, const uint8_t* ahead,
                       const Inputs<Fmt>* inputs, F (&sums)[T][C]) {
#pragma GCC unroll 1  // If this is unrolled, GCC shuffles the tile between registers and halves the speed.
  for (int l = 0; l < Fmt::kLines; ++l, line += kLineBytes<Fmt>, ahead += w.ahead_step) {
    w.template prefetch<C>(ahead, w.data_gap);
    if constexpr (Fmt::kPaired) {
      U weights[C];
      UNROLL for (int c = 0; c < C; ++c) weights[c] = load<U>(w.weights_at(line, c));
      UNROLL for (int t = 0; t < T; ++t) {
        const I pair = splat(load<int32_t>(inputs[t * kDepth<Fmt>].values + 2 * l));
        UNROLL for (int c = 0; c < C; ++c) sums[t][c] = Fmt::add_pairs(sums[t][c], weights[c], pair);
      }
    } else {
      UNROLL for (int i = 0; i < kPerLine<Fmt>; ++i) {
        F weights[C];
        UNROLL for (int c = 0; c < C; ++c) {
          weights[c] = Fmt::weights(w.weights_at(line, c), i);
          if constexpr (Fmt::kScaleBytes > 0) weights[c] *= Fmt::scales(w.scales_at(block, c));
        }
        UNROLL for (int t = 0; t < T; ++t) {
          const F x = splat(inputs[t * kDepth<Fmt>].values[l * kPerLine<Fmt> + i]);
          UNROLL for (int c = 0; c < C; ++c) sums[t][c] = fma(weights[c], x, sums[t][c]);
        }
      }
    }
  }
}

// Does the same for a quantised format. The block's products are summed as integers, and then scaled.
template <class Fmt, int T, int C>
INLINE void add_integers(const Slab<Fmt>& w, int block, const uint8_t* line, const uint8_t* ahead,
                         const Inputs<Fmt>* inputs, F (&sums)[T][C]) {
  I tile[T][C];
  UNROLL for (int t = 0; t < T; ++t) {
    UNROLL for (int c = 0; c < C; ++c) tile[t][c] = splat(Dot::kKeepsOffset ? inputs[t * kDepth<Fmt>].offset : 0);
  }
#pragma GCC unroll 1
  for (int l = 0; l < Fmt::kLines; ++l, line += kLineBytes<Fmt>, ahead += w.ahead_step) {
    w.template prefetch<C>(ahead, w.data_gap);
    UNROLL for (int i = 0; i < kPerLine<Fmt>; ++i) {
      Dot weights[C];
      UNROLL for (int c = 0; c < C; ++c) weights[c] = Dot::of(Fmt::weights(w.weights_at(line, c), i));
      UNROLL for (int t = 0; t < T; ++t) {
        const I x = splat(load<int32_t>(inputs[t * kDepth<Fmt>].values + 4 * (l * kPerLine<Fmt> + i)));
        UNROLL for (int c = 0; c < C; ++c) tile[t][c] = weights[c].add(tile[t][c], x);
      }
    }
  }
  UNROLL for (int c = 0; c < C; ++c) {
    const F scales = Fmt::scales(w.scales_at(block, c));
    [[maybe_unused]] F shortfalls;
    if constexpr (Fmt::kZeroPoints) shortfalls = Fmt::shortfalls(w.scales_at(block, c)) * (-1.0f / 128);
    UNROLL for (int t = 0; t < T; ++t) {
      F products = to_float(tile[t][c]);
      // Every term here is an integer below 2 ** 24, so nothing is rounded.
      if constexpr (Fmt::kZeroPoints) products = fma(shortfalls, to_float(splat(inputs[t * kDepth<Fmt>].offset)), products);
      sums[t][c] = fma(products, scales * inputs[t * kDepth<Fmt>].scale, sums[t][c]);
    }
  }
}

// Adds the product of a slab and T tokens to the sums `before`, in registers, and stores them in `sums`.
template <class Fmt, int T, int C>
NOINLINE void multiply_slab(const Slab<Fmt>& w, const Inputs<Fmt>* inputs, const float* before, float* sums) {
  F tile[T][C];
  UNROLL for (int t = 0; t < T; ++t) {
    UNROLL for (int c = 0; c < C; ++c) tile[t][c] = load<F>(before + t * kPanelWidth + c * kLanes);
  }
  const uint8_t *data = w.data, *ahead = w.data + w.ahead;
  int block = 0;
  do {  // A loop that might not run would make GCC keep a copy of the tile.
    if constexpr (Fmt::kScaleBytes > 0) {
      w.template prefetch<C>(w.scales_at(block, 0) + 2 * kDepth<Fmt> * Scales<Fmt>::kGroupBytes, w.scale_gap);
    }
    if constexpr (Fmt::kQuantised) {
      add_integers(w, block, data, ahead, inputs, tile);
    } else {
      add_floats(w, block, data, ahead, inputs, tile);
    }
    ++inputs, data += kBlockBytes<Fmt>, ahead += Fmt::kLines * w.ahead_step;
  } while (++block < w.depth);
  UNROLL for (int t = 0; t < T; ++t) {
    UNROLL for (int c = 0; c < C; ++c) store(sums + t * kPanelWidth + c * kLanes, tile[t][c]);
  }
}

// Finishes one vector of outputs, from `output` on, for `count` rows from `row` on.
template <class Fmt>
INLINE void write_results(const LinearArgs& a, int64_t row, int count, int output, const float* sums) {
  const int64_t stride = a.weight.outputs, at = row * stride + output;
  const float* residual = a.residual ? a.residual + at : nullptr;
  float* out = a.out + at;
  const auto write = [&](int lanes) __attribute__((always_inline)) {
    const F bias = a.bias ? load_first(a.bias + output, lanes) : F{};
    for (int t = 0; t < count; ++t) {
      F y = load<F>(sums + t * kPanelWidth);
      if constexpr (Fmt::kRowScales) y *= Scales<Fmt>(a.weight).of_rows(output / kTileRows, output % kTileRows);
      y += bias;
      if (residual) y += load_first(residual + t * stride, lanes);
      store_first(out + t * stride, lanes, y);
    }
  };
  stride - output >= kLanes ? write(kLanes) : write(stride - output);
}

// Multiplies tile `tile` of each stream by `tokens` rows from `row` on, C vectors of outputs at a time.
// Stream s is the s-th quarter of the matrix, so consecutive calls continue each stream.
template <class Fmt, int C>
void multiply_panel(const LinearArgs& a, int tile, int row, int tokens, const SlabInputs<Fmt>* inputs) {
  const Matrix& m = a.weight;
  const Scales<Fmt> scales(m);
  const int64_t stream_tiles = m.tiles / kStreams, stream_blocks = stream_tiles * m.blocks;
  const auto output_at = [&](int first) { return (first / kTileRows * stream_tiles + tile) * kTileRows + first % kTileRows; };
  alignas(64) float sums[kPanelTokens][kPanelWidth];

  // Each group of tokens does a part of the prefetching, which keeps the memory busy throughout.
  const int groups = divide_up(tokens, kTokens), group_size = divide_up(tokens, groups);
  const int ahead = prefetch_bytes(groups), ahead_step = divide_up(kLineBytes<Fmt>, groups);
  // A few tokens wait for memory, which is faster if the streams take short turns.
  const int step = groups == 1 && C * kLanes < kPanelWidth ? max(kTurnBytes / kBlockBytes<Fmt>, 1) : kDepth<Fmt>;
  for (int begin = 0; begin < m.blocks; begin += step) {
    const int depth = min(step, m.blocks - begin);
    const Inputs<Fmt>* blocks = &inputs[begin / kDepth<Fmt> * tokens][begin % kDepth<Fmt>];
    const bool is_last = begin + depth == m.blocks;
    for (int first = 0; first < kPanelWidth; first += C * kLanes) {
      const int64_t own_tile = first / kTileRows * stream_tiles + tile;
      Slab<Fmt> w{m.data + (own_tile * m.blocks + begin) * kBlockBytes<Fmt>, scales.of_block(own_tile, begin),
                  stream_blocks * kBlockBytes<Fmt>, stream_tiles * scales.tile_bytes, depth, scales.shift,
                  ahead, ahead_step};
      for (int t = 0; t < tokens; t += group_size, w.ahead += ahead_step * Fmt::kLines * depth) {
        const int count = min(group_size, tokens - t);
        // A group's results lie far apart. Their cache lines are fetched during its last slab, and its stores
        // complete during the next group's.
        for (int c = first; is_last && c < first + C * kLanes; c += kTileRows) {
          for (int64_t i = 0, at = int64_t{row + t} * m.outputs + output_at(c); i < count; ++i, at += m.outputs) {
            __builtin_prefetch(a.out + at, 1);
            if (a.residual) __builtin_prefetch(a.residual + at);
          }
        }
        const float* before = begin ? &sums[t][first] : kZeros;
        with_count(count, [&](auto height) __attribute__((always_inline)) {
          multiply_slab<Fmt, height.value, C>(w, blocks + t * kDepth<Fmt>, before, &sums[t][first]);
        });
        for (int c = first; is_last && c < first + C * kLanes; c += kLanes) {
          write_results<Fmt>(a, row + t, count, output_at(c), &sums[t][c]);
        }
      }
    }
  }
}

template <class Fmt>
void linear_in(const LinearArgs& a) {
  const int64_t slabs = divide_up(a.weight.blocks, kDepth<Fmt>);
  const int panels = divide_up(a.rows, kPanelTokens);
  const int panel_size = min(round_up(divide_up(a.rows, panels), kTokens), kPanelTokens);
  // The inputs are stored as [panel, slab, token], the order in which multiply_panel reads them.
  auto* inputs = static_cast<SlabInputs<Fmt>*>(scratch(Scope::kCall, a.rows * slabs * sizeof(SlabInputs<Fmt>)));
  parallel_for(a.rows, [&](int row) {
    const int first = row - row % panel_size;
    prepare_row(a, row, inputs + first * slabs + (row - first), min(panel_size, a.rows - first));
  });
  // A quantised format has two sums for each output, so only half as many outputs fit in the registers. With
  // few tokens it matters more to read all the streams at once.
  constexpr int kNarrow = Fmt::kQuantised && kLanes == kTileRows ? kColumns / 2 : kColumns;
  const auto multiply = a.rows > kTokens ? multiply_panel<Fmt, kNarrow> : multiply_panel<Fmt, kColumns>;
  // A panel takes a chunk of neighbouring tiles in turn, whose results share pages of memory.
  const int tiles = a.weight.tiles / kStreams;
  const int chunk = max(kChunkBytes / (kStreams * a.weight.blocks * kBlockBytes<Fmt>), 1);
  parallel_for(tiles * panels, [&](int item) {
    const int start = item / panels / chunk * chunk, size = min(chunk, tiles - start), within = item - start * panels;
    const int first = within / size * panel_size;
    multiply(a, start + within % size, first, min(panel_size, a.rows - first), inputs + first * slabs);
  });
}

void linear(const LinearArgs& a) {
  if (a.rows > 0) with_format(a.weight.format, [&](auto format) { linear_in<decltype(format)>(a); });
}

}  // namespace
}  // namespace specjax
