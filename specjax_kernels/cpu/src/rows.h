// The small kernels that treat each token by itself: embedding, RMS norm, and splitting heads with RoPE.
#pragma once

#include "formats.h"
#include "pool.h"

namespace specjax {
namespace {

// Calls body for each row. Threads take four rows at a time, because handing over fewer short rows costs more
// than computing them.
template <class Body>
void for_rows(int rows, const Body& body) {
  constexpr int kRowsPerItem = 4;
  parallel_for(divide_up(rows, kRowsPerItem), [&](int item) {
    for (int row = item * kRowsPerItem; row < min(rows, (item + 1) * kRowsPerItem); ++row) body(row);
  });
}

// Dequantises one row of a tiled matrix.
template <class Fmt>
void read_row(const Matrix& m, int row, float* out) {
  const int lane = row % kLanes, first = row % kTileRows - lane;
  constexpr int kInputs = Fmt::kInputs, kLineInputs = kInputs / Fmt::kLines;
  const Scales<Fmt> scales(m);
  for (int input = 0; input < m.inputs; ++input) {
    const int64_t block = int64_t{row / kTileRows} * m.blocks + input / kInputs;
    const uint8_t* line = m.data + block * kBlockBytes<Fmt> + input % kInputs / kLineInputs * kLineBytes<Fmt> +
                          first * Fmt::kLaneBytes;
    if constexpr (Fmt::kQuantised) {
      const int stored = Fmt::weights(line, input % kLineInputs / 4)[lane] >> (input % 4 * 8) & 0xff;
      out[input] = stored - 128;
    } else {
      out[input] = Fmt::weights(line, input % kLineInputs)[lane];
    }
    if constexpr (Fmt::kScaleBytes > 0) {
      const uint8_t* stored = scales.of_block(row / kTileRows, input / kInputs) + first * Fmt::kScaleBytes;
      F scale = Fmt::scales(stored);
      if constexpr (Fmt::kZeroPoints) out[input] += Fmt::shortfalls(stored)[lane];
      if constexpr (Fmt::kRowScales) scale *= scales.of_rows(row / kTileRows, first);
      out[input] *= scale[lane];
    }
  }
}

void embed(const EmbedArgs& a) {
  with_format(a.weight.format, [&](auto format) {
    for_rows(a.rows, [&](int row) {
      const int token = min(max(a.tokens[row], 0), a.weight.outputs - 1);
      read_row<decltype(format)>(a.weight, token, a.out + int64_t{row} * a.weight.inputs);
    });
  });
}

void rms_norm(const NormArgs& a) {
  for_rows(a.rows, [&](int64_t row) { normalise(a.x + row * a.width, a.weight, a.eps, a.width, a.out + row * a.width); });
}

void split_heads(const HeadsArgs& a) {
  const int half = a.pairs;
  for_rows(a.rows, [&](int64_t row) {
    auto* cosines = static_cast<float*>(scratch(Scope::kItem, a.dim * sizeof(float)));
    float* sines = cosines + half;
    for (int i = 0; i < half; ++i) {
      const float angle = a.positions[row] * a.frequencies[i];
      cosines[i] = __builtin_cosf(angle);
      sines[i] = __builtin_sinf(angle);
    }
    const float* from = a.qkv + row * (a.heads + 2 * a.kv_heads) * a.dim;
    const auto rotate = [&](int heads, const float* norm, float* to) {
      for (int head = 0; head < heads; ++head, from += a.dim, to += a.dim) {
        if (norm) normalise(from, norm, a.eps, a.dim, to);
        const float* x = norm ? to : from;
        if (!norm) std::memcpy(to + 2 * half, from + 2 * half, (a.dim - 2 * half) * sizeof(float));
        for (int i = 0; i < half; i += kLanes) {
          const F low = load_first(x + i, half - i), high = load_first(x + half + i, half - i);
          const F cosine = load_first(cosines + i, half - i), sine = load_first(sines + i, half - i);
          store_first(to + i, half - i, low * cosine - high * sine);
          store_first(to + half + i, half - i, high * cosine + low * sine);
        }
      }
    };
    rotate(a.heads, a.q_norm, a.q + row * a.heads * a.dim);
    rotate(a.kv_heads, a.k_norm, a.k + row * a.kv_heads * a.dim);
    std::memcpy(a.v + row * a.kv_heads * a.dim, from, a.kv_heads * a.dim * sizeof(float));
  });
}

}  // namespace
}  // namespace specjax
