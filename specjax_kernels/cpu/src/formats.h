// How the kernels read each weight format. tiling.py writes this layout.
//
// A tile is kTileRows rows of the matrix. One block of a tile (kTileRows x kInputs weights) is stored as
// kLines lines. A line holds the same few inputs for each of the tile's rows, side by side.
#pragma once

#include "kernels.h"
#include "vector_math.h"

namespace specjax {
namespace {

// What a format has unless it says otherwise.
struct Defaults {
  static constexpr int kInputs = kBlock;
  static constexpr bool kZeroPoints = false, kRowScales = false, kPaired = false;
};

// Converts the e4m3fn code in the top byte of each lane.
INLINE F from_e4m3(U top) {
  const I code = (I)(top >> 24 & 0x7f);
  const F size = code < 8 ? to_float(code) * 0x1p-9f : (F)((code + (120 << 3)) << 20);
  return (F)((U)size | (top & 0x80000000u));
}

// For the float formats, weights(line, i) returns the weights of the line's input `i`.
struct Float32 : Defaults {
  static constexpr bool kQuantised = false;
  static constexpr int kLaneBytes = 4, kLines = 32, kScaleBytes = 0;
  static INLINE F weights(const uint8_t* line, int) { return load<F>(line); }
};

struct Float16 : Defaults {
  static constexpr bool kQuantised = false;
  static constexpr int kLaneBytes = 2, kLines = 32, kScaleBytes = 0;
  static INLINE F weights(const uint8_t* line, int) { return load_half(line); }
};

struct Bfloat16 : Defaults {
  static constexpr bool kQuantised = false;
  static constexpr int kLaneBytes = 4, kLines = 16, kScaleBytes = 0;
  static INLINE F weights(const uint8_t* line, int i) {
    const U pair = load<U>(line);
    return (F)(i == 0 ? pair << 16 : pair & 0xffff0000u);
  }
#if defined(SPECJAX_avx512bf16)
  // One instruction multiplies both weights of a lane by two activations, which are rounded to bfloat16.
  static constexpr bool kPaired = true;
  static INLINE F add_pairs(F sum, U weights, I inputs) { return dot_pairs(sum, weights, (U)inputs); }
#endif
};

// FP8 (e4m3fn) counts as a float format, because its activations stay float32.
template <class Scale>
struct Fp8 : Defaults {
  static constexpr bool kQuantised = false;
  static constexpr int kLaneBytes = 4, kLines = 8, kScaleBytes = sizeof(Scale);
  static INLINE F weights(const uint8_t* line, int i) { return from_e4m3(load<U>(line) << (24 - 8 * i)); }
  static INLINE F scales(const uint8_t* from) { return sizeof(Scale) == 1 ? (F)(widen_bytes(from) << 23) : load<F>(from); }
};

// For the quantised formats, weights(line, i) returns the weights of the line's inputs 4i .. 4i + 3, as bytes
// that are offset by 128.
template <class Scale>
struct Int8 : Defaults {
  static constexpr bool kQuantised = true;
  static constexpr int kLaneBytes = 4, kLines = 8, kScaleBytes = sizeof(Scale);
  static INLINE U weights(const uint8_t* line, int) { return load<U>(line); }
  static INLINE F scales(const uint8_t* from) { return sizeof(Scale) == 2 ? load_half(from) : load<F>(from); }
};

struct Mxfp4 : Defaults {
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

struct Int4 : Defaults {
  static constexpr bool kQuantised = true;
  static constexpr int kLaneBytes = 4, kLines = 4, kScaleBytes = 2;
  static INLINE U weights(const uint8_t* line, int i) { return (load<U>(line) >> (4 * i) & 0x0f0f0f0fu) + 0x78787878u; }
  static INLINE F scales(const uint8_t* from) { return load_half(from); }
};

struct Nvfp4 : Mxfp4 {
  static constexpr bool kRowScales = true;
  static constexpr int kInputs = 16, kLines = 2;
  static INLINE F scales(const uint8_t* from) { return from_e4m3(widen_bytes(from) << 24) * 0.5f; }
};

// Unsigned codes are offset by their zero point, which is the last byte of their scale, and not by 128.
// shortfalls() returns the difference, which must be added to each weight.
template <int Bits>
struct Unsigned : Defaults {
  static constexpr bool kQuantised = true, kZeroPoints = true;
  static constexpr int kLaneBytes = 4, kLines = Bits, kScaleBytes = 4;
  static INLINE U weights(const uint8_t* line, int i) {
    return Bits == 8 ? load<U>(line) : load<U>(line) >> (4 * i) & 0x0f0f0f0fu;
  }
  static INLINE F scales(const uint8_t* from) { return (F)(load<U>(from) & 0xffffff00u); }
  static INLINE F shortfalls(const uint8_t* from) { return to_float(128 - (load<I>(from) & 0xff)); }
};

// Finds the scales of a matrix.
template <class Fmt>
struct Scales {
  static constexpr int kGroupBytes = Fmt::kScaleBytes * kTileRows;
  static constexpr int kRowBytes = Fmt::kRowScales ? sizeof(float) * kTileRows : 0;
  const uint8_t* start;
  int shift;  // 2 ** shift blocks share a scale.
  int64_t tile_bytes;

  INLINE explicit Scales(const Matrix& m) : start(m.scales) {
    const bool by_128 = m.format == Format::kUint4G128 || m.format == Format::kUint8G128;
    shift = m.format == Format::kInt8Channel ? 30 : by_128 ? 2 : 0;
    tile_bytes = int64_t{((m.blocks - 1) >> shift) + 1} * kGroupBytes + kRowBytes;
  }
  INLINE const uint8_t* of_block(int64_t tile, int block) const {
    return start + tile * tile_bytes + (block >> shift) * kGroupBytes;
  }
  // Returns the scales of a vector of rows, from the tile's row `first` on.
  INLINE F of_rows(int64_t tile, int first) const {
    return load<F>(start + (tile + 1) * tile_bytes - kRowBytes + first * sizeof(float));
  }
};

template <class Fmt>
constexpr int kLineBytes = Fmt::kLaneBytes * kTileRows;

template <class Fmt>
constexpr int kBlockBytes = kLineBytes<Fmt> * Fmt::kLines;

// The number of calls of weights() that it takes to read one line.
template <class Fmt>
constexpr int kPerLine = Fmt::kInputs / Fmt::kLines / (Fmt::kQuantised ? 4 : 1);

// Calls body with a value of the format's type, so that the format is known when compiling.
template <class Body>
INLINE void with_format(Format format, const Body& body) {
  switch (format) {
    case Format::kFloat32: return body(Float32{});
    case Format::kFloat16: return body(Float16{});
    case Format::kBfloat16: return body(Bfloat16{});
    case Format::kInt8: return body(Int8<Half>{});
    case Format::kMxfp4: return body(Mxfp4{});
    case Format::kInt4: return body(Int4{});
    case Format::kFp8: return body(Fp8<uint8_t>{});
    case Format::kFp8Scaled: return body(Fp8<float>{});
    case Format::kInt8Channel: return body(Int8<float>{});
    case Format::kUint4:
    case Format::kUint4G128: return body(Unsigned<4>{});
    case Format::kUint8:
    case Format::kUint8G128: return body(Unsigned<8>{});
    case Format::kNvfp4: return body(Nvfp4{});
  }
}

}  // namespace
}  // namespace specjax
