// The table of kernels. This file is compiled once for each instruction set, which SPECJAX_ISA names.
#include "attention.h"
#include "delta.h"
#include "linear.h"
#include "rows.h"
#include "sampling.h"

namespace specjax {

const Kernels SPECJAX_ISA = {linear, embed, rms_norm, split_heads, write_cache, attention, delta_net, sample, logprobs};

}  // namespace specjax
