// Which instruction set's kernels run.
#pragma once

#include "kernels.h"

#define SPECJAX_EXPORT extern "C" __attribute__((visibility("default")))

namespace specjax {

const Kernels& active_kernels();

}  // namespace specjax

// The index-th instruction set that this CPU can run, best first; null after the last.
SPECJAX_EXPORT const char* specjax_instruction_set(int index);

SPECJAX_EXPORT void specjax_configure(int instruction_set, int threads);
