# Compilers, flags and where the programs land.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

# Most of the code only directs other code, and compiles far sooner at -O1. Targets marked HOT
# get -O3.
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-O1>)
add_compile_definitions(NDEBUG)

set(FT_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined or thread")
if(FT_SANITIZE)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=${FT_SANITIZE};-g1>")
  add_link_options(-fsanitize=${FT_SANITIZE})
endif()

find_program(CCACHE ccache)
if(CCACHE)
  # Relative paths let a second checkout reuse the first one's objects.
  set(launcher ${CMAKE_COMMAND} -E env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} CCACHE_NOHASHDIR=1
               ${CCACHE})
  set(CMAKE_CXX_COMPILER_LAUNCHER ${launcher})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${launcher})
endif()

find_program(MOLD mold)
if(MOLD)
  add_link_options(-fuse-ld=mold)
endif()

find_program(NVCC nvcc HINTS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES bin)
include(CMakeDependentOption)
cmake_dependent_option(FT_CUDA "Build the GPU path" ON NVCC OFF)
if(FT_CUDA)
  set(CMAKE_CUDA_COMPILER ${NVCC})
  set(CMAKE_CUDA_ARCHITECTURES "80-real;89-real;90" CACHE STRING "Ampere, Ada and Hopper")
  set(CMAKE_CUDA_STANDARD 17)
  set(CMAKE_CUDA_RUNTIME_LIBRARY None)
  enable_language(CUDA)
else()
  message(STATUS "Building for the CPU only; the GPU path needs nvcc from CUDA 13")
endif()
