// How the kernels read each weight format. tiling.py writes this layout.
//
// A tile is kTileRows rows of the matrix. One block of a tile (kTileRows x kBlock weights) is stored as
// kLines lines. A line holds the same few inputs for each of the tile's rows, side by side.
#pragma once

#include "kernels.h"
#include "vector_math.h"

namespace specjax {
namespace {

// For the float formats, weights(line, i) returns the weights of the line's input `i`.
struct Float32 {
  static constexpr bool kQuantised = false;
  static constexpr int kLaneBytes = 4, kLines = 32, kScaleBytes = 0;
  static INLINE F weights(const uint8_t* line, int) { return load<F>(line); }
};

struct Float16 {
  static constexpr bool kQuantised = false;
  static constexpr int kLaneBytes = 2, kLines = 32, kScaleBytes = 0;
  static INLINE F weights(const uint8_t* line, int) { return load_half(line); }
};

struct Bfloat16 {
  static constexpr bool kQuantised = false;
  static constexpr int kLaneBytes = 4, kLines = 16, kScaleBytes = 0;
  static INLINE F weights(const uint8_t* line, int i) {
    const U pair = load<U>(line);
    return (F)(i == 0 ? pair << 16 : pair & 0xffff0000u);
  }
};

// FP8 (e4m3fn) counts as a float format, because its activations stay float32.
template <class Scale>
struct Fp8 {
  static constexpr bool kQuantised = false;
  static constexpr int kLaneBytes = 4, kLines = 8, kScaleBytes = sizeof(Scale);
  static INLINE F weights(const uint8_t* line, int i) {
    const U top = load<U>(line) << (24 - 8 * i);
    const I code = (I)(top >> 24 & 0x7f);
    const F size = code < 8 ? to_float(code) * 0x1p-9f : (F)((code + (120 << 3)) << 20);
    return (F)((U)size | (top & 0x80000000u));
  }
  static INLINE F scales(const uint8_t* from) { return sizeof(Scale) == 1 ? (F)(widen_bytes(from) << 23) : load<F>(from); }
};

// For the quantised formats, weights(line, i) returns the weights of the line's inputs 4i .. 4i + 3, as bytes
// that are offset by 128.
struct Int8 {
  static constexpr bool kQuantised = true;
  static constexpr int kLaneBytes = 4, kLines = 8, kScaleBytes = 2;
  static INLINE U weights(const uint8_t* line, int) { return load<U>(line); }
  static INLINE F scales(const uint8_t* from) { return load_half(from); }
};

struct Mxfp4 {
  static constexpr bool kQuantised = true;
  static constexpr int kLaneBytes = 4, kLines = 4, kScaleBytes = 1;
  // The table holds twice each e2m1 value, which is an integer. The scale is halved to match.
  static constexpr uint8_t kDoubled[16] = {128, 129, 130, 131, 132, 134, 136, 140,
                                           128, 127, 126, 125, 124, 122, 120, 116};
  static INLINE U weights(const uint8_t* line, int i) {
    return lookup(kDoubled, load<U>(line) >> (4 * i) & 0x0f0f0f0fu);
  }
  static INLINE F scales(const uint8_t* from) { return (F)(widen_bytes(from) << 23) * 0.5f; }
};

struct Int4 {
  static constexpr bool kQuantised = true;
  static constexpr int kLaneBytes = 4, kLines = 4, kScaleBytes = 2;
  static INLINE U weights(const uint8_t* line, int i) { return (load<U>(line) >> (4 * i) & 0x0f0f0f0fu) + 0x78787878u; }
  static INLINE F scales(const uint8_t* from) { return load_half(from); }
};

template <class Fmt>
constexpr int kLineBytes = Fmt::kLaneBytes * kTileRows;

template <class Fmt>
constexpr int kBlockBytes = kLineBytes<Fmt> * Fmt::kLines;

// The number of calls of weights() that it takes to read one line.
template <class Fmt>
constexpr int kPerLine = kBlock / Fmt::kLines / (Fmt::kQuantised ? 4 : 1);

// Calls body with a value of the format's type, so that the format is known when compiling.
template <class Body>
INLINE void with_format(Format format, const Body& body) {
  switch (format) {
    case Format::kFloat32: return body(Float32{});
    case Format::kFloat16: return body(Float16{});
    case Format::kBfloat16: return body(Bfloat16{});
    case Format::kInt8: return body(Int8{});
    case Format::kMxfp4: return body(Mxfp4{});
    case Format::kInt4: return body(Int4{});
    case Format::kFp8: return body(Fp8<uint8_t>{});
    case Format::kFp8Scaled: return body(Fp8<float>{});
  }
}

}  // namespace
}  // namespace specjax
