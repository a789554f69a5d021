flashgen_test(stored_pack LABELS gpu ARGUMENTS "${fixtures}/v1.launches.fgpack")

# For python/test_launch_traces.py.
add_library(recorder SHARED compat/recorder.c)
target_include_directories(recorder SYSTEM PRIVATE "${FLASHGEN_CUDA_INCLUDE}"
                                                   "${FLASHGEN_NVRTC_INCLUDE}")
target_compile_options(recorder PRIVATE -Wno-unused-parameter)
target_link_libraries(recorder PRIVATE emulator)
target_link_options(recorder PRIVATE LINKER:--no-as-needed)
add_executable(trace compat/trace.c)
target_link_libraries(trace PRIVATE flashgen)
