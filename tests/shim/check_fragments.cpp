// Compares fragments.h with CuTe's description of the same instructions.
#include <cstdio>
// clang-format off: the traits need the tensor header first
#include <cute/tensor.hpp>
#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>
// clang-format on

#include "fragments.h"

template <typename Operation>
int mma_differences() {
  using Traits = cute::MMA_Traits<Operation>;
  int differences = 0;
  for (int lane = 0; lane < 32; ++lane) {
    // CuTe numbers cells column by column, and sees B transposed.
    for (int value = 0; value < 8; ++value) {
      const simt::Cell a = simt::a_cell(lane, value);
      differences += typename Traits::ALayout{}(lane, value) != a.row + 16 * a.column;
    }
    for (int value = 0; value < 4; ++value) {
      const simt::Cell b = simt::b_cell(lane, value), c = simt::c_cell(lane, value);
      differences += typename Traits::BLayout{}(lane, value) != b.column + 8 * b.row;
      differences += typename Traits::CLayout{}(lane, value) != c.row + 16 * c.column;
    }
  }
  return differences;
}

template <typename Operation>
int load_differences(bool transposed) {
  using Traits = cute::Copy_Traits<Operation>;
  int differences = 0;
  for (int lane = 0; lane < 32; ++lane) {
    for (int value = 0; value < 8; ++value) {
      const simt::Cell cell = simt::loaded_cell(lane, value, transposed);
      differences += typename Traits::DstLayout{}(lane, 16 * value) !=
                     typename Traits::SrcLayout{}(cell.row, 16 * cell.column);
    }
  }
  return differences;
}

int main() {
  std::printf("%d cells differ\n", mma_differences<cute::SM80_16x8x16_F32BF16BF16F32_TN>() +
                                       mma_differences<cute::SM80_16x8x16_F32F16F16F32_TN>() +
                                       load_differences<cute::SM75_U32x4_LDSM_N>(false) +
                                       load_differences<cute::SM75_U16x8_LDSM_T>(true));
}
