# flashgen as a guest in another program.
add_library(host_support STATIC host/apart.c host/ramp.c)
target_link_libraries(host_support PUBLIC harness)

flashgen_test(contexts SOURCE host/test_contexts.c LABELS emulated gpu)
target_link_libraries(test_contexts PRIVATE host_support)

add_executable(bench_host host/bench_host.c host/ramp.c)
target_link_libraries(bench_host PRIVATE flashgen_runtime flashgen_jit)
target_compile_options(bench_host PRIVATE -Wno-unused-parameter)

include("${CMAKE_CURRENT_LIST_DIR}/examples.cmake")
