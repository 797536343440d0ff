// The kernels' threads and scratch memory.
#pragma once

#include <cstddef>

namespace specjax {

// Sets the number of threads. It has an effect only before the first parallel_for.
void set_thread_count(int count);

void run_items(int items, void (*run)(const void* context, int item), const void* context);

// Calls body(0) .. body(items - 1) in parallel. Each thread starts on a contiguous share of the items and
// then helps the others, so the calling thread finishes the work alone if the other threads are late.
template <class Body>
void parallel_for(int items, const Body& body) {
  run_items(items, [](const void* f, int item) { (*static_cast<const Body*>(f))(item); }, &body);
}

// kCall memory holds what a kernel shares with all its items. kItem memory belongs to one item.
enum class Scope { kCall, kItem };

// Returns scratch memory of the calling thread. It is aligned to a cache line, and stays valid until the
// thread's next request in the same `scope`.
void* scratch(Scope scope, size_t bytes);

}  // namespace specjax
