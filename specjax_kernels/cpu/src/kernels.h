// The arguments of each CPU kernel, and the table of kernels that each instruction set provides.
//
// Every kernel sums a token's terms in an order that does not depend on the other tokens of the call.
// Verifying a block of drafts therefore gives the same bits as decoding one token at a time.
#pragma once

#include <cstdint>

namespace specjax {

constexpr int kTileRows = 16;  // The rows of a weight matrix that are interleaved in memory, as one tile.
constexpr int kStreams = 4;    // The tiles read at once, since one stream cannot fill the memory bus.
constexpr int kBlock = 32;     // The inputs of a row that the matmul reads at a time.
constexpr int kPage = 16;      // The positions in a page of the KV cache.

// The order must match FORMATS in weights.py.
enum class Format : int32_t {
  kFloat32, kFloat16, kBfloat16, kInt8, kMxfp4, kInt4, kFp8, kFp8Scaled,
  kInt8Channel, kUint4, kUint4G128, kUint8, kUint8G128, kNvfp4
};

// A weight matrix as laid out by tiling.py.
struct Matrix {
  Format format;
  const uint8_t* data;
  const uint8_t* scales;
  int tiles, blocks, outputs, inputs;
};

struct LinearArgs {
  Matrix weight;
  const float *x, *norm, *bias, *residual;  // All but x may be null.
  float eps;
  bool gated;
  int rows;
  float* out;
};

struct EmbedArgs {
  Matrix weight;
  const int32_t* tokens;
  int rows;
  float* out;
};

struct NormArgs {
  const float *x, *weight;
  float eps;
  int rows, width;
  float* out;
};

struct HeadsArgs {
  const float *qkv, *frequencies, *q_norm, *k_norm;  // The norms may be null.
  const int32_t* positions;
  float eps;
  int rows, heads, kv_heads, dim, pairs;
  float *q, *k, *v;
};

// One layer of the cache: keys are [page, head, dim, kPage], values [page, head, kPage, value_dim].
struct CacheLayer {
  void *keys, *values;
  bool half;
  int kv_heads, dim, value_dim;
};

struct WriteArgs {
  CacheLayer cache;
  const float *k, *v;
  const int32_t* places;  // page * kPage + offset, or negative to skip the row.
  int rows;
};

struct AttentionArgs {
  CacheLayer cache;
  const float* q;
  const int32_t *table, *starts, *counts, *lengths;
  float scale;
  bool causal;
  // Queries that are wider than the keys mean a latent cache, whose values are the rest of the keys.
  int window, slots, table_width, heads, query_dim;
  float* out;
  const float* sinks = nullptr;  // A score for each head that joins the softmax without a value.
  bool may_round = false;        // Whether the products may be those of bfloat16.
};

// The arguments for one DeltaNet layer. reference/delta.py describes the arrays.
struct DeltaArgs {
  float* matrices;
  const float *history, *x, *taps, *rates, *biases;
  const int32_t *starts, *counts, *lengths, *settled, *settles;
  int slots, heads, dim, value_dim, ring, tap_count, channels;
  float* out;
};

struct SampleArgs {
  const float *logits, *temperature, *top_p, *min_p;
  const int32_t* top_k;
  const uint32_t* keys;
  int rows, vocab;
  int32_t* tokens;
  float* cutoffs;
};

struct LogprobsArgs {
  const float* logits;
  const int32_t* tokens;  // Negative to skip the row.
  int rows, vocab, top;
  int32_t *ids, *ranks;
  float* logprobs;
};

struct Kernels {
  void (*linear)(const LinearArgs&);
  void (*embed)(const EmbedArgs&);
  void (*rms_norm)(const NormArgs&);
  void (*split_heads)(const HeadsArgs&);
  void (*write_cache)(const WriteArgs&);
  void (*attention)(const AttentionArgs&);
  void (*delta_net)(const DeltaArgs&);
  void (*sample)(const SampleArgs&);
  void (*logprobs)(const LogprobsArgs&);
};

extern const Kernels portable, avx2, avx512bw, avx512, avx512bf16, neon;

}  // namespace specjax
