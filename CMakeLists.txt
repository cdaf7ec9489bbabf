# Builds the extension module. setup.py drives this; see docs/install.md.
cmake_minimum_required(VERSION 3.26)
project(d2f_ext LANGUAGES CXX)

option(D2F_SHIM "Compile the CUDA kernels as host C++ against the SIMT shim, for tests" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
if(CMAKE_CUDA_COMPILER)
  enable_language(CUDA)
endif()

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND)
  link_libraries(OpenMP::OpenMP_CXX)
endif()
include_directories(csrc)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-psabi>")

file(GLOB binding_sources CONFIGURE_DEPENDS python/*.cpp)
file(GLOB cpu_sources CONFIGURE_DEPENDS csrc/*/*_cpu.cpp)
file(GLOB cuda_sources CONFIGURE_DEPENDS csrc/*/*.cu)

if(D2F_SHIM)
  set(module _d2f_shim)
else()
  set(module _d2f_ext)
endif()
pybind11_add_module(${module} NO_EXTRAS ${binding_sources})
string(REPLACE ";" " " architectures "${CMAKE_CUDA_ARCHITECTURES}")
target_compile_definitions(
  ${module} PRIVATE D2F_MODULE_NAME=${module} D2F_CUDA_VERSION="${CMAKE_CUDA_COMPILER_VERSION}"
                    D2F_CUDA_ARCHITECTURES="${architectures}")

function(add_cpu_kernels isa)
  add_library(cpu_${isa} OBJECT ${cpu_sources})
  target_compile_definitions(cpu_${isa} PRIVATE D2F_ISA=k${isa})
  target_compile_options(cpu_${isa} PRIVATE -ffp-contract=fast ${ARGN})
  target_link_libraries(${module} PRIVATE cpu_${isa})
endfunction()

add_cpu_kernels(Baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT D2F_SHIM)
  add_cpu_kernels(Avx2 -mavx2 -mfma)
  add_cpu_kernels(Avx512 -mavx512f -mavx512vl -mavx512bw -mavx512dq -mfma)
  target_compile_definitions(${module} PRIVATE D2F_WITH_X86_KERNELS)
endif()

if(D2F_SHIM)
  include(tests/shim/shim.cmake)
elseif(CMAKE_CUDA_COMPILER)
  target_sources(${module} PRIVATE ${cuda_sources})
  target_compile_definitions(${module} PRIVATE D2F_WITH_CUDA)
  target_compile_options(${module} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-lineinfo>")
  # Our copy of the CUDA runtime must not stand in for torch's.
  target_link_options(${module} PRIVATE "LINKER:--exclude-libs,ALL")
endif()
