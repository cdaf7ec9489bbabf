# Included by the top-level CMakeLists.txt when D2F_SHIM is on.
set_source_files_properties(${cuda_sources} PROPERTIES LANGUAGE CXX)
target_sources(${module} PRIVATE ${cuda_sources} ${CMAKE_CURRENT_LIST_DIR}/simt.cpp)
# First on the path, so that the shim's <cuda_runtime.h> and "common/ptx.cuh" are the ones found.
target_include_directories(${module} BEFORE PRIVATE ${CMAKE_CURRENT_LIST_DIR})
target_compile_definitions(${module} PRIVATE D2F_WITH_CUDA D2F_GPU_MEMORY_IS_HOST)
target_compile_options(${module} PRIVATE -Wno-unknown-pragmas -fno-strict-aliasing)
