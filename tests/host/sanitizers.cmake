# Copies of the host code under the sanitizers: flashgen_asan has the address and undefined-behaviour
# ones and libFuzzer's counters, and flashgen_tsan the thread one. The emulator stays as it is.
# The target `sanitized` builds all that uses them.
include_guard()
if(NOT CMAKE_C_COMPILER_ID STREQUAL "Clang")
  message(FATAL_ERROR "FLASHGEN_SANITIZERS needs Clang; `./dev sanitize` sets it up.")
endif()

flashgen_embed(sanitized_sources.c "${PROJECT_SOURCE_DIR}/templates" ${embedded})
add_library(sanitized_sources STATIC sanitized_sources.c)
target_link_libraries(sanitized_sources PRIVATE flashgen_internal)
add_custom_target(sanitized)

set(asan -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
set(tsan -fsanitize=thread)
foreach(kind asan tsan)
  add_library(flashgen_${kind} STATIC ${runtime_sources} ${jit_sources})
  target_link_libraries(flashgen_${kind} PUBLIC flashgen_internal sanitized_sources)
  target_include_directories(flashgen_${kind} SYSTEM
                             PUBLIC $<TARGET_PROPERTY:flashgen_jit,INCLUDE_DIRECTORIES>)
  target_compile_definitions(flashgen_${kind}
                             PRIVATE $<TARGET_PROPERTY:flashgen_jit,COMPILE_DEFINITIONS>)
  target_compile_options(flashgen_${kind} PUBLIC ${${kind}} -O1 -Wno-unused-parameter)
  target_link_options(flashgen_${kind} PUBLIC ${${kind}})
endforeach()
target_compile_options(flashgen_asan PRIVATE -fsanitize=fuzzer-no-link)
# The choice among a function's clones would run before the sanitizer has started.
target_compile_options(flashgen_tsan PRIVATE "-Dtarget_clones(...)=unused")
