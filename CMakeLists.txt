# Builds the CPU kernels. Without a C++ compiler it builds nothing, and specjax runs on plain XLA.
cmake_minimum_required(VERSION 3.20)
project(specjax_kernels LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER OR WIN32)
  message(WARNING "No GCC or Clang found: specjax will use the much slower XLA reference on CPUs.")
  return()
endif()
enable_language(CXX)

find_package(Threads REQUIRED)
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
  OUTPUT_VARIABLE jaxlib OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Only the kernels' own fma() may fuse, or a token's rounding would depend on its neighbours.
add_compile_options(-Wall -ffp-contract=off -fno-math-errno)

set(src specjax_kernels/cpu/src)
add_library(specjax_cpu MODULE ${src}/ffi.cc ${src}/dispatch.cc ${src}/pool.cc)
target_include_directories(specjax_cpu SYSTEM PRIVATE "${jaxlib}/include")
target_link_libraries(specjax_cpu PRIVATE Threads::Threads)

function(add_instruction_set name)
  add_library(${name} OBJECT ${src}/kernels.cc)
  target_compile_definitions(${name} PRIVATE SPECJAX_ISA=${name} SPECJAX_${name})
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(specjax_cpu PRIVATE ${name})
endfunction()

add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|amd64|AMD64")
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  # GCC 12 takes its own AVX-512 headers for uninitialised reads.
  set(wide -mavx512f -mavx512bw -mavx512vl -mavx512dq -mfma -mf16c -Wno-uninitialized)
  add_instruction_set(avx512bw ${wide})
  add_instruction_set(avx512 ${wide} -mavx512vnni)
  add_instruction_set(avx512bf16 ${wide} -mavx512vnni -mavx512bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(neon -march=armv8.2-a+dotprod)
endif()

install(TARGETS specjax_cpu LIBRARY DESTINATION specjax_kernels/cpu)
