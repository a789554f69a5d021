# Builds with flashgen, or alone against an installed one.
cmake_minimum_required(VERSION 3.18)
if(NOT TARGET flashgen::flashgen)
  project(flashgen_examples LANGUAGES C)
  find_package(flashgen 0.1 REQUIRED)
endif()

find_package(CUDAToolkit 12 QUIET)
if(NOT TARGET CUDA::cuda_driver)
  message(STATUS "The examples are left out: they need a CUDA toolkit")
  return()
endif()
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")

add_executable(example_attention attention.c)
target_link_libraries(example_attention PRIVATE flashgen::flashgen CUDA::cuda_driver)

foreach(name training decode prefill)
  add_executable(example_${name} ${name}.c)
  target_link_libraries(example_${name} PRIVATE flashgen::flashgen CUDA::cudart_static m)
endforeach()

if(TARGET flashgen::cli)
  set(FLASHGEN_EXAMPLE_ARCHS sm_90a CACHE STRING "For the example's pack, split by commas")
  add_custom_command(
    OUTPUT kernels.c
    COMMAND "${CMAKE_COMMAND}" -E env "FLASHGEN_CACHE_DIR=${CMAKE_CURRENT_BINARY_DIR}/cache"
            $<TARGET_FILE:flashgen::cli> pack -o kernels.c --c-symbol kernels
            --arch ${FLASHGEN_EXAMPLE_ARCHS} --dtype bf16 --d 64 --causal --n 200
    DEPENDS flashgen::cli
    VERBATIM)
  add_executable(example_linked_pack linked_pack.c kernels.c)
  target_link_libraries(example_linked_pack PRIVATE flashgen::flashgen-rt CUDA::cudart_static)
endif()
