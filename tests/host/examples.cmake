# The examples check their own results. They run on a GPU as they are, and on the emulator in place
# of the CUDA runtime.
if(NOT TARGET example_linked_pack)
  return()
endif()

foreach(name attention training decode prefill linked_pack)
  add_test(NAME gpu.example_${name}
           COMMAND sh -c [["$0" doctor --json | grep -q '"can_run": true' || exit 77; exec "$1"]]
                   $<TARGET_FILE:flashgen_cli> $<TARGET_FILE:example_${name}>)
  set_tests_properties(gpu.example_${name} PROPERTIES LABELS gpu ENVIRONMENT "${cache}"
                                                      SKIP_RETURN_CODE 77)
endforeach()

add_custom_command(
  OUTPUT emulator_kernels.c
  COMMAND "${CMAKE_COMMAND}" -E env ${cache} ${emulator} $<TARGET_FILE:flashgen_cli> pack
          -o emulator_kernels.c --c-symbol kernels --dtype bf16 --d 64 --causal --n 200
  DEPENDS flashgen_cli emulator
  VERBATIM)

foreach(name training decode prefill linked_pack)
  add_executable(${name}_on_emulator ../examples/${name}.c)
  target_include_directories(${name}_on_emulator SYSTEM PRIVATE "${FLASHGEN_CUDA_INCLUDE}")
  target_link_libraries(${name}_on_emulator PRIVATE emulator m
                        $<IF:$<STREQUAL:${name},linked_pack>,flashgen-rt,flashgen>)
  add_test(NAME emulated.example_${name} COMMAND ${name}_on_emulator)
  set_tests_properties(emulated.example_${name} PROPERTIES LABELS emulated
                                                           ENVIRONMENT "${cache};${emulator}")
endforeach()
target_sources(linked_pack_on_emulator PRIVATE emulator_kernels.c)
