// Categorical sampling with float64 probabilities and 53-bit uniforms.
#pragma once

#include "common/cpu.h"
#include "common/stream.h"
#include "rows/logits.h"

namespace d2f {

struct SampleParams {
  Logits logits;
  Sampling sampling;
  int64_t* tokens;  // [rows]
};

void sample_cuda(const SampleParams& params, Stream stream);

template <Isa kIsa>
void sample_cpu(const SampleParams& params, int threads);

}  // namespace d2f
