# PyTorch, the PJRT header and the FFI headers come from Python packages that the build requires.
# Each folder can be given instead, as -DINSTEP_TORCH_DIR=... and so on.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

# Locates a package without importing it.
function(instep_find_package variable package folder)
  if(${variable})
    return()
  endif()
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u; print(u.find_spec('${package}').submodule_search_locations[0])"
    OUTPUT_VARIABLE location OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed ERROR_QUIET)
  if(failed)
    message(FATAL_ERROR "${Python_EXECUTABLE} has no package ${package}. Install the build "
                        "requirements in pyproject.toml, or set ${variable}.")
  endif()
  set(${variable} "${location}/${folder}" PARENT_SCOPE)
endfunction()

instep_find_package(INSTEP_TORCH_DIR torch "")
instep_find_package(INSTEP_PJRT_DIR xla_plugins.xla_cpu_pjrt "")
instep_find_package(INSTEP_FFI_INCLUDE_DIR jaxlib include)

add_library(xla::headers INTERFACE IMPORTED)
target_include_directories(xla::headers INTERFACE ${INSTEP_PJRT_DIR}/include ${INSTEP_FFI_INCLUDE_DIR})

# Not find_package(Torch), which asks for a CUDA toolkit whenever PyTorch was built with one.
add_library(torch::cpu INTERFACE IMPORTED)
target_include_directories(torch::cpu INTERFACE
  ${INSTEP_TORCH_DIR}/include ${INSTEP_TORCH_DIR}/include/torch/csrc/api/include)
target_compile_definitions(torch::cpu INTERFACE AT_PER_OPERATOR_HEADERS USE_DISTRIBUTED)
target_link_libraries(torch::cpu INTERFACE
  ${INSTEP_TORCH_DIR}/lib/libtorch_cpu.so ${INSTEP_TORCH_DIR}/lib/libc10.so)

add_library(torch::python INTERFACE IMPORTED)
target_link_libraries(torch::python INTERFACE torch::cpu ${INSTEP_TORCH_DIR}/lib/libtorch_python.so)
