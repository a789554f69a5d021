# libemulator stands in for both libcuda and libnvrtc. It is for tests only, and is never installed.
find_package(Boost REQUIRED COMPONENTS context)

flashgen_embed(emulator_sources.c "${CMAKE_CURRENT_SOURCE_DIR}" primitives.h builtins.inc ptx.inc)
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(emulator SHARED ${sources} emulator_sources.c "${PROJECT_SOURCE_DIR}/autotune/reference/numbers.c")
target_include_directories(emulator PRIVATE "${PROJECT_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}/runtime/include")
target_include_directories(emulator SYSTEM PRIVATE "${FLASHGEN_CUDA_INCLUDE}" "${FLASHGEN_NVRTC_INCLUDE}")
target_compile_definitions(emulator PRIVATE _GNU_SOURCE)
target_compile_options(emulator PRIVATE -O3 -fno-semantic-interposition -Wno-psabi)
target_link_libraries(emulator PRIVATE Boost::context ${CMAKE_DL_LIBS})
target_link_options(emulator PRIVATE -Wl,-Bsymbolic)
set_target_properties(emulator PROPERTIES CXX_STANDARD 17 CXX_EXTENSIONS OFF CXX_VISIBILITY_PRESET hidden)
