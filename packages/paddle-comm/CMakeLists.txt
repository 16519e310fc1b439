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
find_package(Threads REQUIRED)
add_library(core STATIC csrc/call.cpp csrc/channels.cpp csrc/collectives.cpp csrc/exchange.cpp
                        csrc/kernels.cpp csrc/lane.cpp csrc/network.cpp csrc/network_transport.cpp
                        csrc/peers.cpp csrc/scheduler.cpp csrc/segment.cpp csrc/shared_buffer.cpp
                        csrc/tensor.cpp csrc/waiting.cpp)
target_compile_options(core PRIVATE -Wall -Wextra)
target_link_libraries(core PUBLIC Threads::Threads)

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

# A plain C library, apart from the module, so that the module needs no part of CUDA.
option(PADDLE_COMM_CUDA "Build the CUDA kernels" OFF)
if(PADDLE_COMM_CUDA)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES 80 90)
  endif()
  set(CMAKE_CUDA_STANDARD 17)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  enable_language(CUDA)
  add_library(paddle_comm_cuda MODULE csrc/cuda/library.cu)
  # Paddle has its own copy of the runtime, which may be of another version.
  target_link_options(paddle_comm_cuda PRIVATE LINKER:--exclude-libs,ALL)
  if(SKBUILD)
    install(TARGETS paddle_comm_cuda LIBRARY DESTINATION paddle_comm)
  else()  # also see that the GPU tests' driver compiles
    target_sources(paddle_comm_cuda PRIVATE tests/native/driver.cu)
    target_include_directories(paddle_comm_cuda PRIVATE csrc)
    target_compile_options(paddle_comm_cuda PRIVATE -Werror=all-warnings)
  endif()
endif()

# Without Python's build backend, build the stress test instead of the module.
if(NOT SKBUILD)
  add_executable(stress tests/native/stress.cpp tests/native/stress_gpu.cpp
                        tests/native/stress_waiting.cpp)
  target_include_directories(stress PRIVATE csrc tests/native/host_cuda)
  target_compile_options(stress PRIVATE -Wall -Wextra -Wno-unknown-pragmas -ffp-contract=off)
  # Optimizing it under a sanitizer takes longer than running it.
  set_source_files_properties(tests/native/stress_gpu.cpp PROPERTIES COMPILE_OPTIONS -O0)
  target_link_libraries(stress PRIVATE core)
  return()
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_native NOMINSIZE csrc/binding/module.cpp csrc/binding/result_pool.cpp
                    csrc/binding/shared_memory.cpp)
target_include_directories(_native PRIVATE csrc)
target_link_libraries(_native PRIVATE core)
install(TARGETS _native LIBRARY DESTINATION paddle_comm)

# The bridge is compiled against the Paddle that is a build requirement. Where there is none, as on
# Arm, the package works without it.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "from importlib.metadata import distribution as d; print(d('paddlepaddle').locate_file('paddle'))"
  OUTPUT_VARIABLE PADDLE OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT PADDLE)
  return()
endif()
Python_add_library(_bridge MODULE WITH_SOABI csrc/bridge/gloo_link.cpp csrc/bridge/group.cpp
                   csrc/bridge/module.cpp csrc/bridge/ops.cpp csrc/bridge/redirect.cpp
                   csrc/bridge/rings.cpp)
target_include_directories(_bridge PRIVATE csrc)
target_include_directories(_bridge SYSTEM PRIVATE ${PADDLE}/include ${PADDLE}/include/third_party)
# These are the settings of Paddle's own build. pybind11 shares its types only under one ABI tag.
target_compile_definitions(_bridge PRIVATE PADDLE_WITH_CUSTOM_DEVICE PADDLE_WITH_GLOO
                                           PYBIND11_BUILD_ABI="_cxxabi1016")
# Paddle's headers define its singletons. Hiding those would give the module copies of its own.
set_target_properties(_bridge PROPERTIES CXX_VISIBILITY_PRESET default)
target_compile_options(_bridge PRIVATE -O2 -Wall -Wextra)
# `import paddle` has loaded these, so the module finds them by name and needs no path.
target_link_directories(_bridge PRIVATE ${PADDLE}/base ${PADDLE}/libs)
target_link_libraries(_bridge PRIVATE core -l:libpaddle.so -l:libphi_core.so -l:libcommon.so
                                      ${CMAKE_DL_LIBS})
target_link_options(_bridge PRIVATE LINKER:--exclude-libs,ALL)
install(TARGETS _bridge LIBRARY DESTINATION paddle_comm)

# Python compares this with the installed Paddle before it loads the module.
file(READ ${PADDLE}/version/__init__.py version_file)
string(REGEX MATCH "\nfull_version *= '([^']*)'" _ "${version_file}")
set(paddle_version ${CMAKE_MATCH_1})
string(REGEX MATCH "\ncommit *= '([^']*)'" _ "${version_file}")
file(WRITE ${CMAKE_BINARY_DIR}/_bridge_abi.txt "${paddle_version} ${CMAKE_MATCH_1}\n")
install(FILES ${CMAKE_BINARY_DIR}/_bridge_abi.txt DESTINATION paddle_comm)
