# flashgen as a guest in another program.
set(host_support host/apart.c host/ramp.c)
file(STRINGS host/faults.c wrapped REGEX "^(WRAP|BY_HAND)[(]")
list(TRANSFORM wrapped REPLACE "^[A-Z_]+[(]([a-z_]+),.*" "LINKER:--wrap=\\1")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS host/faults.c)

add_library(host_support STATIC ${host_support})
target_link_libraries(host_support PUBLIC harness)

flashgen_test(contexts SOURCE host/test_contexts.c LABELS emulated gpu)
flashgen_test(faults SOURCE host/test_faults.c) # it runs under the sanitizers, which see leaks
foreach(name contexts faults)
  target_link_libraries(test_${name} PRIVATE host_support)
endforeach()
target_sources(test_faults PRIVATE host/faults.c)
target_link_libraries(test_faults PRIVATE twin)
target_link_options(test_faults PRIVATE ${wrapped})

add_executable(bench_host host/bench_host.c host/ramp.c)
target_link_libraries(bench_host PRIVATE flashgen_runtime flashgen_jit)
target_compile_options(bench_host PRIVATE -Wno-unused-parameter)

include("${CMAKE_CURRENT_LIST_DIR}/examples.cmake")

if(FLASHGEN_SANITIZERS)
  include("${CMAKE_CURRENT_LIST_DIR}/sanitizers.cmake")
  get_target_property(harness_sources harness SOURCES)
  foreach(kind asan tsan)
    add_library(harness_${kind} STATIC ${harness_sources} ${host_support})
    target_link_libraries(harness_${kind} PUBLIC flashgen_${kind} PkgConfig::FG_CMOCKA)
  endforeach()

  # The test `name` again, under a sanitizer, with the arguments that follow.
  function(sanitize kind name)
    get_target_property(sources test_${name} SOURCES)
    add_executable(${kind}_${name} ${sources})
    target_link_libraries(${kind}_${name} PRIVATE harness_${kind} twin)
    add_dependencies(sanitized ${kind}_${name})
    add_test(NAME ${kind}.${name} COMMAND ${kind}_${name} ${ARGN})
    set_tests_properties(${kind}.${name} PROPERTIES LABELS sanitized
                                                    ENVIRONMENT "${cache};${twins}")
  endfunction()

  sanitize(asan faults)
  target_link_options(asan_faults PRIVATE ${wrapped})
  sanitize(asan api)
  sanitize(asan pack "${CMAKE_CURRENT_SOURCE_DIR}/fixtures")
  foreach(kind asan tsan)
    sanitize(${kind} contexts)
  endforeach()
endif()
