// The thread pool behind parallel_for, and each thread's scratch memory.
#include "pool.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace specjax {
namespace {

using namespace std::chrono_literals;

// A worker spins for long enough to bridge the gap between two kernels or two rounds. Then it sleeps, so an
// idle engine uses no CPU.
constexpr auto kWorkerSpin = 1000us;
// A worker that takes much longer than this over its last item has lost its core. The caller then sleeps, so
// that the worker can have the caller's core.
constexpr auto kCallerSpin = 200us;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// A condition variable whose waiters spin for a while before they sleep.
class Signal {
 public:
  template <class Ready>
  void wait(std::chrono::microseconds spin, Ready ready) {
    if (ready()) return;
    const auto deadline = std::chrono::steady_clock::now() + spin;
    do {
      for (int i = 0; i < 256; ++i) {
        if (ready()) return;
        relax();
      }
      std::this_thread::yield();
    } while (std::chrono::steady_clock::now() < deadline);
    std::unique_lock lock(mutex_);
    ++sleepers_;
    wake_.wait(lock, ready);
    --sleepers_;
  }

  void notify() {
    if (sleepers_ == 0) return;
    { std::lock_guard lock(mutex_); }
    wake_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable wake_;
  std::atomic<int> sleepers_{0};
};

// Worker threads that run one job at a time, together with the thread that submitted the job.
class Pool {
 public:
  explicit Pool(int threads) : shares_(threads) {
    for (int id = 1; id < threads; ++id) std::thread([this, id] { serve(id); }).detach();
  }

  // Runs all items of a job. Returns false, having run nothing, if another caller is using the pool.
  bool try_run(int items, void (*run)(const void*, int), const void* context) {
    std::unique_lock lock(owner_, std::try_to_lock);
    if (!lock) return false;
    run_ = run;
    context_ = context;
    const int64_t threads = shares_.size();
    for (int id = 0; id < threads; ++id) {
      shares_[id].next.store((int64_t{items} * id + threads - 1) / threads, std::memory_order_relaxed);
      shares_[id].end = (int64_t{items} * (id + 1) + threads - 1) / threads;
    }
    ++epoch_;
    opened_.notify();
    drain(0);
    ++epoch_;
    left_.wait(kCallerSpin, [&] { return inside_ == 0; });
    return true;
  }

 private:
  // The range of items that one thread starts on.
  struct alignas(64) Share {
    std::atomic<int> next;
    int end;
  };

  // Runs the items of thread `id`'s own share, then whatever is left of the other shares.
  void drain(size_t id) {
    for (size_t i = 0; i < shares_.size(); ++i) {
      Share& share = shares_[(id + i) % shares_.size()];
      while (share.next.load(std::memory_order_relaxed) < share.end) {
        const int item = share.next.fetch_add(1, std::memory_order_relaxed);
        if (item < share.end) run_(context_, item);
      }
    }
  }

  void serve(int id) {
    for (uint64_t seen = 0;;) {
      opened_.wait(kWorkerSpin, [&] { return epoch_ != seen; });
      seen = epoch_;
      if (seen % 2 == 0) continue;
      ++inside_;
      if (epoch_ == seen) drain(id);  // Otherwise the job has closed and its context may be gone.
      if (--inside_ == 0) left_.notify();
    }
  }

  std::vector<Share> shares_;
  std::mutex owner_;
  Signal opened_, left_;
  alignas(64) std::atomic<uint64_t> epoch_{0};  // Odd while a job is open.
  void (*run_)(const void*, int) = nullptr;
  const void* context_ = nullptr;
  alignas(64) std::atomic<int> inside_{0};  // The number of workers that have entered the job.
};

int thread_count = 1;

}  // namespace

void set_thread_count(int count) { thread_count = count; }

void run_items(int items, void (*run)(const void*, int), const void* context) {
  // The pool is never freed, because its threads outlive main.
  static Pool* const pool = new Pool(thread_count);
  if (items > 1 && pool->try_run(items, run, context)) return;
  for (int item = 0; item < items; ++item) run(context, item);
}

void* scratch(Scope scope, size_t bytes) {
  struct alignas(64) Line {
    char bytes[64];
  };
  thread_local std::vector<Line> buffers[2];
  auto& buffer = buffers[static_cast<int>(scope)];
  if (buffer.size() * sizeof(Line) < bytes) buffer.resize(bytes / sizeof(Line) + 1);
  return buffer.data();
}

}  // namespace specjax
