// Turns run-time choices into template arguments.
#pragma once

#include <stdexcept>

#include "common/dtype.h"

namespace d2f {

// Calls `function` with the std::integral_constant that equals `value`.
template <int... kValues, typename Function>
void with_constant(int value, Function function) {
  if (!((value == kValues && (function(std::integral_constant<int, kValues>{}), true)) || ...)) {
    throw std::invalid_argument("no kernel is compiled for this size");
  }
}

template <typename Function>
void with_half_type(DType dtype, Function function) {
  dtype == DType::kBFloat16 ? function(BFloat16{}) : function(Float16{});
}

}  // namespace d2f
