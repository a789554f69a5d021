# libflashgen-emulator stands in for libcuda, libcudart and libnvrtc.
find_package(Boost REQUIRED COMPONENTS context)

flashgen_embed(emulator_sources.c "${CMAKE_CURRENT_SOURCE_DIR}" primitives.h builtins.inc ptx.inc)
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(emulator SHARED ${sources} emulator_sources.c "${PROJECT_SOURCE_DIR}/autotune/reference/numbers.c"
            "${PROJECT_SOURCE_DIR}/runtime/problem/dtype.c")
target_include_directories(emulator PRIVATE "${PROJECT_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}/runtime/include")
target_include_directories(emulator SYSTEM PRIVATE "${FLASHGEN_CUDA_INCLUDE}" "${FLASHGEN_NVRTC_INCLUDE}")
target_compile_definitions(emulator PRIVATE _GNU_SOURCE)
target_compile_options(emulator PRIVATE -O3 -fopenmp-simd -fno-semantic-interposition -Wno-psabi)
# Its products of 16-bit numbers are exact in double, so FMA changes no result.
include(CheckCSourceRuns)
check_c_source_runs([[int main(void) {
  return !(__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"));
}]] FLASHGEN_HOST_HAS_AVX2)
target_compile_options(emulator PRIVATE "$<$<BOOL:${FLASHGEN_HOST_HAS_AVX2}>:-mavx2;-mfma>")
target_link_libraries(emulator PRIVATE Boost::context PkgConfig::FG_LIBS ${CMAKE_DL_LIBS})
target_link_options(emulator PRIVATE -Wl,-Bsymbolic)
set_target_properties(emulator PROPERTIES CXX_STANDARD 17 CXX_EXTENSIONS OFF CXX_VISIBILITY_PRESET hidden
                      OUTPUT_NAME flashgen-emulator LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
