// Philox4x32-10 (Salmon et al., 2011): random numbers as a pure function of a key and a counter.
#pragma once

#include "common/portable.h"

namespace d2f {

struct RandomBits {
  uint64_t first, second;
};

D2F_INLINE RandomBits philox(uint64_t key, uint64_t counter_low, uint64_t counter_high) {
  uint32_t k0 = uint32_t(key), k1 = uint32_t(key >> 32);
  uint32_t c0 = uint32_t(counter_low), c1 = uint32_t(counter_low >> 32);
  uint32_t c2 = uint32_t(counter_high), c3 = uint32_t(counter_high >> 32);
  for (int round = 0; round < 10; ++round) {
    const uint64_t left = uint64_t{0xD2511F53u} * c0, right = uint64_t{0xCD9E8D57u} * c2;
    c0 = uint32_t(right >> 32) ^ c1 ^ k0;
    c1 = uint32_t(right);
    c2 = uint32_t(left >> 32) ^ c3 ^ k1;
    c3 = uint32_t(left);
    k0 += 0x9E3779B9u;
    k1 += 0xBB67AE85u;
  }
  return {uint64_t{c1} << 32 | c0, uint64_t{c3} << 32 | c2};
}

// Uniform on [0, 1), with all 53 bits of a double.
D2F_INLINE double to_uniform(uint64_t bits) { return double(bits >> 11) * 0x1p-53; }

}  // namespace d2f
