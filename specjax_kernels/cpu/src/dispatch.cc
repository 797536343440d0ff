// Detects the instruction sets that this CPU supports, and holds the kernels of the chosen one.
#include "dispatch.h"

#include <vector>

#include "pool.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace specjax {
namespace {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
};

std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> found;
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq")) {
    if (__builtin_cpu_supports("avx512vnni")) found.push_back({"avx512", &avx512});
    // Intel's recent CPUs have the bfloat16 instructions too, but run them more slowly than those of float32.
    if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bf16")) {
      found.insert(__builtin_cpu_is("amd") ? found.begin() : found.end(), {"avx512bf16", &avx512bf16});
    }
    found.push_back({"avx512bw", &avx512bw});
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back({"avx2", &avx2});
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back({"neon", &neon});
#elif defined(__aarch64__) && defined(__APPLE__)
  found.push_back({"neon", &neon});
#endif
  found.push_back({"portable", &portable});
  return found;
}

const std::vector<InstructionSet> available = detect();
const Kernels* active = available.front().kernels;

}  // namespace

const Kernels& active_kernels() { return *active; }

}  // namespace specjax

const char* specjax_instruction_set(int index) {
  return static_cast<size_t>(index) < specjax::available.size() ? specjax::available[index].name : nullptr;
}

void specjax_configure(int instruction_set, int threads) {
  specjax::active = specjax::available.at(instruction_set).kernels;
  specjax::set_thread_count(threads);
}
