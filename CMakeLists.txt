cmake_minimum_required(VERSION 3.24)
project(instep VERSION 0.1.0 LANGUAGES CXX)

option(INSTEP_BUILD_PYTHON "Build the Python extension" ON)
option(INSTEP_BUILD_TESTS "Build the C++ tests, which need GoogleTest" OFF)
option(INSTEP_WERROR "Treat warnings as errors" OFF)
option(INSTEP_UNITY "Compile each folder as one unit, which halves a full build" ON)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CMAKE_COMMAND} -E env
      CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime ${CCACHE})
  add_compile_options($<$<CXX_COMPILER_ID:GNU>:-fpch-preprocess>)
endif()

add_compile_options(-Wall -Wextra -Wno-missing-field-initializers $<$<BOOL:${INSTEP_WERROR}>:-Werror>)

include(cmake/Dependencies.cmake)

function(instep_sources variable)
  list(TRANSFORM ARGN REPLACE "(.+)" "${PROJECT_SOURCE_DIR}/src/instep/\\1/*.cpp")
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${ARGN})
  foreach(source ${sources})
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(RELATIVE_PATH folder BASE_DIRECTORY ${PROJECT_SOURCE_DIR}/src/instep)
    string(REPLACE "/" "_" group ${folder})
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
  set(${variable} ${sources} PARENT_SCOPE)
endfunction()

set(loop_options -fopenmp-simd -fno-math-errno -fno-semantic-interposition)

# The layers that know nothing of PyTorch.
instep_sources(xla_sources base pjrt hlo)
add_library(instep_xla OBJECT ${xla_sources})
target_include_directories(instep_xla PUBLIC src)
target_compile_options(instep_xla PRIVATE ${loop_options})
target_link_libraries(instep_xla PUBLIC xla::headers ${CMAKE_DL_LIBS})

# All that needs no Python.
instep_sources(torch_sources graph interpreter target advice runtime lower device transport collective parallel cpu)
list(FILTER torch_sources EXCLUDE REGEX "/cpu/simd/[^/]+$")
add_library(instep SHARED ${torch_sources})
target_link_libraries(instep PUBLIC instep_xla instep::torch)
set_target_properties(instep_xla instep PROPERTIES UNITY_BUILD ${INSTEP_UNITY} UNITY_BUILD_MODE GROUP)
target_compile_options(instep PRIVATE ${loop_options})
target_precompile_headers(instep PRIVATE <ATen/core/Tensor.h> <torch/library.h>)

# The vector kernels, once for each instruction set. Other processors get libtorch's.
instep_sources(simd_sources cpu/simd)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  foreach(set avx2 avx512)
    add_library(instep_${set} OBJECT ${simd_sources})
    target_include_directories(instep_${set} PRIVATE src)
    target_compile_options(instep_${set} PRIVATE ${loop_options})
    target_sources(instep PRIVATE $<TARGET_OBJECTS:instep_${set}>)
  endforeach()
  target_compile_definitions(instep_avx512 PRIVATE INSTEP_AVX512)
endif()

if(INSTEP_BUILD_PYTHON)
  instep_sources(binding_sources bindings)
  Python_add_library(_C MODULE WITH_SOABI ${binding_sources})
  target_link_libraries(_C PRIVATE instep torch::python)
  target_compile_options(_C PRIVATE -O1)
  target_compile_definitions(_C PRIVATE INSTEP_VERSION="${PROJECT_VERSION}")
  target_precompile_headers(_C PRIVATE src/instep/bindings/bindings.h)
  set_target_properties(_C PROPERTIES CXX_VISIBILITY_PRESET hidden INSTALL_RPATH "$ORIGIN")
  set_target_properties(_C PROPERTIES UNITY_BUILD ${INSTEP_UNITY} UNITY_BUILD_MODE GROUP)
endif()

include(cmake/Install.cmake)

if(INSTEP_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
