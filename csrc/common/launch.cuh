// Kernel launches. Nothing here allocates or synchronises, so all of it can be captured in a graph.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "common/portable.h"
#include "common/stream.h"

namespace d2f {

inline void check_cuda(cudaError_t status) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("d2f_ext could not launch a CUDA kernel: ") +
                           cudaGetErrorString(status) +
                           ". `d2f doctor` shows what this build supports.");
}

template <typename... Arguments>
void launch(void (*kernel)(Arguments...), int64_t blocks, int threads, int shared_bytes,
            Stream stream, Arguments... arguments) {
  if (blocks == 0) return;
  if (blocks > INT_MAX) throw std::invalid_argument("the input needs over 2^31 thread blocks");
  check_cuda(cudaSetDevice(stream.device));
  if (shared_bytes > 48 * 1024) {
    check_cuda(
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
  }
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = dim3(threads);
  config.dynamicSmemBytes = shared_bytes;
  config.stream = reinterpret_cast<cudaStream_t>(stream.handle);
  // Only code compiled for sm_90 or newer waits in ptx::follow_previous_kernel().
  cudaFuncAttributes compiled;
  check_cuda(cudaFuncGetAttributes(&compiled, kernel));
  cudaLaunchAttribute early_start{};
  early_start.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early_start.val.programmaticStreamSerializationAllowed = 1;
  config.attrs = &early_start;
  config.numAttrs = compiled.ptxVersion >= 90;
  check_cuda(cudaLaunchKernelEx(&config, kernel, arguments...));
}

}  // namespace d2f
