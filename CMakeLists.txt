cmake_minimum_required(VERSION 3.20)
project(lasar_native LANGUAGES CXX)

option(LASAR_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(OpenMP REQUIRED)

# The kernels unroll their own loops, so -O3 would only double the build time.
add_compile_options(-O2 -Wall -Wextra -Wno-psabi -fno-math-errno -fno-strict-aliasing)
if(LASAR_SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

# No link-time optimization, which could move code from one instruction set into another.
pybind11_add_module(_lasar_native NO_EXTRAS csrc/bindings.cpp csrc/scratch.cpp)
target_compile_definitions(_lasar_native PRIVATE LASAR_ISA=portable)
target_link_libraries(_lasar_native PRIVATE OpenMP::OpenMP_CXX)
install(TARGETS _lasar_native LIBRARY DESTINATION .)

set(KERNELS attention dense indexed_backward indexed_forward kernels lookup matmul matvec nearest pool_backward pool_forward vq)
list(TRANSFORM KERNELS REPLACE "(.+)" "csrc/\\1.cpp")

# Compiles every kernel into the namespace `name`, with the remaining arguments as flags.
function(add_instruction_set name)
  add_library(${name} OBJECT ${KERNELS})
  set_target_properties(${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_compile_definitions(${name} PRIVATE LASAR_ISA=${name})
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(${name} PRIVATE OpenMP::OpenMP_CXX)
  target_link_libraries(_lasar_native PRIVATE ${name})
endfunction()

# Oldest first: of the standard library's functions that several sets compile, the linker keeps the first copy.
add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  # These sets fuse a multiply and an add only where the source says so.
  set(AVX2 -mavx2 -mfma -mf16c -ffp-contract=off)
  set(AVX512 ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
  add_instruction_set(avx2 ${AVX2})
  add_instruction_set(avx512 ${AVX512})
  add_instruction_set(avx512_bf16 ${AVX512} -mavx512bf16 -mavx512vnni)
  target_compile_definitions(_lasar_native PRIVATE LASAR_X86)
endif()
