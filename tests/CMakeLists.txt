# Labels: host needs only NVRTC, emulated runs kernels on the twins, gpu is skipped without one.
pkg_check_modules(FG_CMOCKA REQUIRED IMPORTED_TARGET cmocka)
add_subdirectory(twin)

add_library(harness STATIC support/harness.c)
target_link_libraries(harness PUBLIC flashgen_runtime flashgen_jit PkgConfig::FG_CMOCKA)
target_compile_options(harness PUBLIC -Wno-unused-parameter)

set(cache "FLASHGEN_CACHE_DIR=${CMAKE_CURRENT_BINARY_DIR}/cache")
set(twins "FLASHGEN_DRIVER=$<TARGET_FILE:twin>" "FLASHGEN_NVRTC=$<TARGET_FILE:twin>"
          "FLASHGEN_WORKER=$<TARGET_FILE:flashgen-worker>")

function(flashgen_test name)
  cmake_parse_arguments(test "" "SOURCE" "LABELS;ARGUMENTS" ${ARGN})
  if(NOT test_SOURCE)
    set(test_SOURCE test_${name}.c)
  endif()
  add_executable(test_${name} ${test_SOURCE})
  target_link_libraries(test_${name} PRIVATE harness)
  foreach(label IN LISTS test_LABELS)
    set(environment ${cache})
    if(label STREQUAL "emulated")
      list(APPEND environment ${twins})
    endif()
    add_test(NAME ${label}.${name} COMMAND test_${name} ${test_ARGUMENTS})
    set_tests_properties(${label}.${name} PROPERTIES LABELS ${label} ENVIRONMENT "${environment}"
                                                     SKIP_RETURN_CODE 77 TIMEOUT 3600)
  endforeach()
endfunction()

foreach(name defaults generator cache numbers)
  flashgen_test(${name} LABELS host)
endforeach()
foreach(name sweep forward backward extremes shares rounds layouts)
  flashgen_test(${name} LABELS emulated gpu)
endforeach()
flashgen_test(primitives LABELS emulated gpu ARGUMENTS "${CMAKE_CURRENT_SOURCE_DIR}/primitives")
flashgen_test(search LABELS host ARGUMENTS "${CMAKE_CURRENT_SOURCE_DIR}/fixtures")
flashgen_test(pack LABELS host ARGUMENTS "${CMAKE_CURRENT_SOURCE_DIR}/fixtures")
flashgen_test(stored_pack LABELS gpu ARGUMENTS "${CMAKE_CURRENT_SOURCE_DIR}/fixtures/v1.launches.fgpack")
flashgen_test(planted LABELS emulated)
flashgen_test(api LABELS emulated)
target_link_libraries(test_api PRIVATE twin)

# Suites that come in folders of their own.
file(GLOB suites CONFIGURE_DEPENDS */suite.cmake)
foreach(suite IN LISTS suites)
  include("${suite}")
endforeach()

add_executable(example_on_twins ../examples/attention.c)
target_include_directories(example_on_twins SYSTEM PRIVATE "${FLASHGEN_CUDA_INCLUDE}")
target_link_libraries(example_on_twins PRIVATE flashgen twin)
add_test(NAME emulated.example COMMAND example_on_twins)
set_tests_properties(emulated.example PROPERTIES LABELS emulated ENVIRONMENT "${cache};${twins}")

# The same program on each library, for python/test_packs.py.
foreach(library flashgen flashgen-rt)
  add_executable(train_on_${library} support/train.c)
  target_include_directories(train_on_${library} SYSTEM PRIVATE "${FLASHGEN_CUDA_INCLUDE}")
  target_link_libraries(train_on_${library} PRIVATE ${library} twin)
endforeach()
