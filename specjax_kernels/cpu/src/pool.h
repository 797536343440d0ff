// The kernels' threads and scratch memory.
#pragma once

#include <cstddef>

namespace specjax {

// Takes effect if called before the first parallel_for.
void set_thread_count(int count);

void run_items(int items, void (*run)(const void* context, int item), const void* context);

// Calls body(0) .. body(items - 1). Each thread starts on a contiguous share, then helps the
// others, so the caller finishes alone if the other threads are late.
template <class Body>
void parallel_for(int items, const Body& body) {
  run_items(items, [](const void* f, int item) { (*static_cast<const Body*>(f))(item); }, &body);
}

// kCall holds what a kernel shares with its items; kItem belongs to one item.
enum class Scope { kCall, kItem };

// Memory of the calling thread, aligned to a cache line and valid until its next request in `scope`.
void* scratch(Scope scope, size_t bytes);

}  // namespace specjax
