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
