// The choice, at run time, of the instruction set whose kernels are used.
#pragma once

#include "kernels.h"

#define SPECJAX_EXPORT extern "C" __attribute__((visibility("default")))

namespace specjax {

const Kernels& active_kernels();

}  // namespace specjax

// Returns the name of the index-th instruction set that this CPU can run, best first, or null after the last.
SPECJAX_EXPORT const char* specjax_instruction_set(int index);

// Selects an instruction set by its index, and sets the number of threads.
SPECJAX_EXPORT void specjax_configure(int instruction_set, int threads);
