// Prints the most arithmetic that the CPU's cores do together, in GFLOP/s, for bfloat16 weights and for int8.
// It loops over the kernels' own instructions, on registers alone. peak.py compiles it.
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#include "simd.h"

using namespace specjax;

template <class Sum, class Step>
double rate(int threads, int products, Step step) {
  constexpr int kSums = 14, kRepeats = 40'000'000;  // Enough to hide the latency, and few enough for the registers.
  const auto work = [&] {
    Sum sums[kSums];
    volatile int unknown = 1;
    UNROLL for (int s = 0; s < kSums; ++s) sums[s] = Sum{} + static_cast<short>(unknown);
    const Sum operand = Sum{} + static_cast<short>(unknown);
    for (int i = 0; i < kRepeats; ++i) {
      UNROLL for (int s = 0; s < kSums; ++s) sums[s] = step(sums[s], operand);
    }
    Sum total{};
    UNROLL for (int s = 0; s < kSums; ++s) total += sums[s];
    for (int lane = 0; lane < kLanes; ++lane) unknown = total[lane] > 0;
  };
  const auto start = std::chrono::steady_clock::now();
  std::vector<std::thread> pool;
  for (int i = 0; i < threads; ++i) pool.emplace_back(work);
  for (auto& thread : pool) thread.join();
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
  return 2e-9 * products * kLanes * kSums * kRepeats * threads / time.count();
}

int main(int, char** arguments) {
  const int threads = std::atoi(arguments[1]);
#if defined(SPECJAX_avx512bf16)
  const double floats = rate<F>(threads, 2, [](F sum, F x) { return dot_pairs(sum, (U)x, (U)x); });
#else
  const double floats = rate<F>(threads, 1, [](F sum, F x) { return specjax::fma(x, x, sum); });
#endif
  std::printf("%f %f\n", floats, rate<I>(threads, 4, [](I sum, I x) { return Dot::of((U)x).add(sum, x); }));
}
