cmake_minimum_required(VERSION 3.18...3.31)
project(paddle_comm LANGUAGES CXX)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "paddle-comm needs Linux, for memfd and futexes.")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

# The core knows nothing of Python, so that a plain C++ program can drive it.
add_library(core STATIC csrc/call.cpp csrc/collectives.cpp csrc/exchange.cpp csrc/kernels.cpp
                        csrc/segment.cpp csrc/tensor.cpp)
target_compile_options(core PRIVATE -Wall -Wextra)

# Compiled once for each instruction set. kernels.cpp picks one at run time. Fused multiply-adds
# would make their bits differ.
function(add_kernels name)
  add_library(kernels_${name} OBJECT csrc/isa/reduce.cpp csrc/isa/rms_norm.cpp)
  target_compile_definitions(kernels_${name} PRIVATE ISA=${name})
  target_compile_options(kernels_${name} PRIVATE -Wall -Wextra -ffp-contract=off ${ARGN})
  target_sources(core PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2 -mavx2 -mf16c)
  add_kernels(avx512 -mavx512f -mavx512bw)
endif()

# Without Python's build backend, build the stress test instead of the module.
if(NOT SKBUILD)
  find_package(Threads REQUIRED)
  add_executable(stress tests/native/stress.cpp)
  target_include_directories(stress PRIVATE csrc)
  target_compile_options(stress PRIVATE -Wall -Wextra -ffp-contract=off)
  target_link_libraries(stress PRIVATE core Threads::Threads)
  return()
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_native NOMINSIZE csrc/module.cpp)
target_link_libraries(_native PRIVATE core)
install(TARGETS _native LIBRARY DESTINATION paddle_comm)
