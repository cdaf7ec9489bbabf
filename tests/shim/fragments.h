// Which matrix element each lane holds in mma.m16n8k16 and ldmatrix. Checked against CuTe.
#pragma once

namespace simt {

struct Cell {
  int row, column;
};

// `value` counts a lane's elements in register order, the lower half of a register first.
constexpr Cell a_cell(int lane, int value) {
  return {lane / 4 + value / 2 % 2 * 8, lane % 4 * 2 + value % 2 + value / 4 * 8};
}

constexpr Cell b_cell(int lane, int value) {
  return {lane % 4 * 2 + value % 2 + value / 2 * 8, lane / 4};
}

constexpr Cell c_cell(int lane, int value) {
  return {lane / 4 + value / 2 * 8, lane % 4 * 2 + value % 2};
}

// For ldmatrix.x4: `row` is the lane that gave the address, `column` the element at that address.
constexpr Cell loaded_cell(int lane, int value, bool transposed) {
  const int matrix = value / 2, major = lane / 4, minor = lane % 4 * 2 + value % 2;
  return transposed ? Cell{8 * matrix + minor, major} : Cell{8 * matrix + major, minor};
}

}  // namespace simt
