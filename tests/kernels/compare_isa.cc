// Runs every kernel on one instruction set (SPECJAX_ISA) and on the portable one, and compares them.
// Buffers have their exact sizes, so that AddressSanitizer sees any stray access.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <random>
#include <vector>

#include "kernels.h"
#include "pool.h"

using namespace specjax;
using Floats = std::vector<float>;
using Ints = std::vector<int32_t>;

namespace {

std::mt19937 rng;
int failures = 0;
#if defined(SPECJAX_avx2)
constexpr bool kOwnRounding = true;
#else
constexpr bool kOwnRounding = false;
#endif
#if defined(SPECJAX_avx512bf16)
constexpr float kBfloat16Tolerance = 5e-3;
#else
constexpr float kBfloat16Tolerance = 0;
#endif

Floats normal(size_t count) {
  Floats values(count);
  for (float& value : values) value = std::normal_distribution<float>()(rng);
  return values;
}

template <class Run>
void compare(const char* name, float tolerance, Run run) {
  const Floats expected = run(portable), actual = run(SPECJAX_ISA);
  double error = 0, size = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    error += std::pow(actual[i] - expected[i], 2);
    size += std::pow(expected[i], 2);
  }
  const bool agrees = size > 0 && std::sqrt(error / size) <= tolerance;
  std::printf("%s %s\n", agrees ? "ok" : "FAILED", name);
  failures += !agrees;
}

// Random weights: each `unit` bytes end in a byte that keeps the number they form moderate.
std::vector<uint8_t> random_bytes(size_t count, int unit, int high) {
  std::vector<uint8_t> bytes(count);
  for (size_t i = 0; i < count; ++i) bytes[i] = unit && i % unit == unit - 1u ? high | (rng() & 0x80) : rng();
  return bytes;
}

// A row has `blocks` blocks of `block_bytes`, and `groups` scales of `scale_bytes`.
void check_weights(Format format, int block_bytes, int unit, int scale_bytes, int blocks = 3, int groups = 3) {
  const int outputs = 70, inputs = 75, tiles = 8, height = tiles * kTileRows;
  const auto data = random_bytes(height * blocks * block_bytes, unit, 0x3e);
  auto scales = random_bytes(height * groups * scale_bytes, std::max(scale_bytes, 2), scale_bytes == 4 ? 0x3c : 0x24);
  if (format == Format::kUint4G128) {
    for (size_t i = 0; i < scales.size(); i += 4) scales[i] %= 16;  // A zero point is one of the codes.
  }
  if (format == Format::kNvfp4) scales = random_bytes(height * (groups + sizeof(float)), 4, 0x3c);
  if (format == Format::kMxfp4 || format == Format::kFp8) std::generate(scales.begin(), scales.end(), [] { return 120 + rng() % 8; });
  const Matrix weight{format, data.data(), scales.data(), tiles, blocks, outputs, inputs};
  for (int rows : {1, 2, 3, 5, 53}) {
    const Floats x = normal(rows * 2 * inputs), norm = normal(inputs), bias = normal(outputs);
    const Floats residual = normal(rows * outputs);
    // AVX2 rounds activations with a scale of its own.
    const float tolerance = scale_bytes && format != Format::kFp8 ? (kOwnRounding ? 2e-2 : 1e-3) : 1e-5;
    compare("linear", tolerance + (format == Format::kBfloat16) * kBfloat16Tolerance, [&](const Kernels& kernels) {
      Floats out(rows * outputs);
      kernels.linear({weight, x.data(), norm.data(), bias.data(), residual.data(), 1e-5, true, rows, out.data()});
      return out;
    });
  }
  compare("embed", 0, [&](const Kernels& kernels) {
    const Ints tokens = {0, 17, 69};
    Floats out(3 * inputs);
    kernels.embed({weight, tokens.data(), 3, out.data()});
    return out;
  });
}

void check_attention(bool half, int dim, bool may_round = false) {
  const int rows = 71, heads = 6, kv_heads = 2;
  const Floats qkv = normal(rows * (heads + 2 * kv_heads) * dim), norm = normal(dim), frequencies = normal(dim / 2);
  const Ints table = {4, 0, 3, 1, 2}, start = {0}, count = {rows};
  Ints positions, places;
  for (int i = 0; i < rows; ++i) positions.push_back(i), places.push_back(table[i / kPage] * kPage + i % kPage);
  compare("attention", (half ? 1e-4 : 1e-5) + may_round * kBfloat16Tolerance, [&](const Kernels& kernels) {
    Floats q(rows * heads * dim), k(rows * kv_heads * dim), v(k), out(q);
    Floats keys(5 * kPage * kv_heads * dim / (half ? 2 : 1)), values(keys);
    const CacheLayer cache{keys.data(), values.data(), half, kv_heads, dim, dim};
    kernels.split_heads({qkv.data(), frequencies.data(), norm.data(), norm.data(), positions.data(), 1e-5, rows, heads,
                         kv_heads, dim, dim / 4, q.data(), k.data(), v.data()});
    kernels.write_cache({cache, k.data(), v.data(), places.data(), rows});
    kernels.attention({cache, q.data(), table.data(), start.data(), count.data(), count.data(), 0.1, !half, 40, 1, 5, heads,
                       dim, out.data(), nullptr, may_round});
    kernels.rms_norm({out.data(), norm.data(), 1e-5, rows * heads, dim, q.data()});
    return q;
  });
}

void check_latent() {
  const int rows = 20, heads = 3, dim = 16, wide = 48;
  const Floats q = normal(rows * heads * (dim + wide));
  Floats keys = normal(2 * kPage * dim), values = normal(2 * kPage * wide);
  const Ints table = {1, 0}, start = {0}, count = {rows};
  compare("latent", 1e-5, [&](const Kernels& kernels) {
    Floats out(rows * heads * wide);
    kernels.attention({{keys.data(), values.data(), false, 1, dim, wide}, q.data(), table.data(), start.data(),
                       count.data(), count.data(), 0.1, true, 40, 1, 2, heads, dim + wide, out.data()});
    return out;
  });
}

void check_delta() {
  const int rows = 5, heads = 2, dim = 16, wide = 32, ring = 6, taps = 4, channels = 2 * dim + heads * wide;
  const Floats x = normal(rows * (channels + 2 * heads)), history = normal(ring * (channels + 2 * heads));
  const Floats weights = normal(taps * channels), rates = {-0.1, -1}, before = normal(heads * dim * wide);
  const Ints start = {0}, count = {rows}, length = {14}, settled = {7}, settles = {10};
  compare("delta", 1e-5, [&](const Kernels& kernels) {
    Floats matrices = before, out(rows * heads * wide);
    kernels.delta_net({matrices.data(), history.data(), x.data(), weights.data(), rates.data(), rates.data(),
                       start.data(), count.data(), length.data(), settled.data(), settles.data(), 1, heads, dim, wide,
                       ring, taps, channels, out.data()});
    out.insert(out.end(), matrices.begin(), matrices.end());
    return out;
  });
}

void check_sampling() {
  const int rows = 4, vocab = 1003;
  const Floats logits = normal(rows * vocab), temperature = {0, 1, 0.7, 2}, top_p = {1, 1, 0.8, 0.5};
  const Floats min_p = {0, 0.01, 0, 0.1};
  const Ints top_k = {0, 0, 40, 0};
  const uint32_t keys[] = {1, 2, 3, 4, 5, 6, 7, 8};
  compare("sampling", 1e-8, [&](const Kernels& kernels) {
    Ints tokens(rows), ranks(rows), ids(rows * 4);
    Floats out(rows), logprobs(rows * 4);
    kernels.sample({logits.data(), temperature.data(), top_p.data(), min_p.data(), top_k.data(), keys, rows, vocab,
                    tokens.data(), out.data()});
    kernels.logprobs({logits.data(), tokens.data(), rows, vocab, 3, ids.data(), ranks.data(), logprobs.data()});
    out.insert(out.end(), logprobs.begin(), logprobs.end());
    for (const Ints& part : {ids, ranks}) out.insert(out.end(), part.begin(), part.end());
    return out;
  });
}

}  // namespace

int main() {
  set_thread_count(3);
  check_weights(Format::kFloat32, 128, 4, 0);
  check_weights(Format::kFloat16, 64, 2, 0);
  check_weights(Format::kBfloat16, 64, 2, 0);
  check_weights(Format::kInt8, 32, 0, 2);
  check_weights(Format::kMxfp4, 16, 0, 1);
  check_weights(Format::kInt4, 16, 0, 2);
  check_weights(Format::kFp8, 32, 0, 1);
  check_weights(Format::kInt8Channel, 32, 0, 4, 3, 1);
  check_weights(Format::kUint4G128, 16, 0, 4, 4, 1);
  check_weights(Format::kUint8, 32, 0, 4);
  check_weights(Format::kNvfp4, 8, 0, 1, 6, 6);
  check_latent();
  check_delta();
  for (int dim : {16, 80}) check_attention(false, dim), check_attention(true, dim), check_attention(true, dim, true);
  check_sampling();
  return failures;
}
