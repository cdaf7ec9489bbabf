// Where a kernel runs, in terms that need no CUDA header.
#pragma once

#include <cstdint>

namespace d2f {

struct Stream {
  int device;
  uintptr_t handle;  // a cudaStream_t
};

}  // namespace d2f
