// The paged KV cache: writing to it, and finding a head's pages.
//
// The cache starts uninitialised. That is safe because keys past a sequence's end are read but masked, and
// values past its end are never read.
#pragma once

#include "kernels.h"
#include "pool.h"
#include "vector_math.h"

namespace specjax {
namespace {

INLINE F load_cached(const float* from) { return load<F>(from); }
INLINE F load_cached(const Half* from) { return load_half(from); }
INLINE void store_cached(float* to, F x) { store(to, x); }
INLINE void store_cached(Half* to, F x) { store(to, to_halves(min(max(x, splat(-65504.0f)), splat(65504.0f)))); }

// Converts `count` floats, and writes them `Step` elements apart.
template <int Step, class Stored>
INLINE void put(Stored* to, const float* from, int count) {
  int i = 0;
  for (; Step == 1 && i + kLanes <= count; i += kLanes) store_cached(to + i, load<F>(from + i));
  for (; i < count; i += kLanes) {
    Stored lanes[kLanes];
    store_cached(lanes, load_first(from + i, count - i));
    for (int lane = 0; lane < min(kLanes, count - i); ++lane) to[(i + lane) * Step] = lanes[lane];
  }
}

template <class Stored>
void write_head(const WriteArgs& a, int head) {
  const int dim = a.cache.dim, value_dim = a.cache.value_dim;
  for (int64_t row = 0; row < a.rows; ++row) {
    if (a.places[row] < 0) continue;
    const int64_t page = (int64_t{a.places[row] / kPage} * a.cache.kv_heads + head) * kPage;
    const int64_t offset = a.places[row] % kPage, from = row * a.cache.kv_heads + head;
    Stored* keys = static_cast<Stored*>(a.cache.keys) + page * dim + offset;
    Stored* values = static_cast<Stored*>(a.cache.values) + (page + offset) * value_dim;
    put<kPage>(keys, a.k + from * dim, dim);
    put<1>(values, a.v + from * value_dim, value_dim);
  }
}

void write_cache(const WriteArgs& a) {
  parallel_for(a.cache.kv_heads,
               [&](int head) { a.cache.half ? write_head<Half>(a, head) : write_head<float>(a, head); });
}

// The cached keys and values of one KV head of one sequence.
template <class Stored>
struct HeadPages {
  const Stored *keys, *values;
  const int32_t* table;
  int64_t page_step;  // The distance from one page to the next, in positions.
  int last_page, dim, value_dim, query_dim;

  INLINE int64_t find(int position) const { return table[min(position / kPage, last_page)] * page_step; }
  INLINE const Stored* key_page(int position) const { return keys + find(position) * dim; }
  INLINE const Stored* value_page(int position) const { return values + find(position) * value_dim; }
  // Returns the page to prefetch for the keys `span` positions on. After the last keys come the first values.
  INLINE const Stored* after_keys(int position, int span) const {
    return (position + span) / kPage <= last_page ? key_page(position + span) : value_page(position % span);
  }
};

}  // namespace
}  // namespace specjax
