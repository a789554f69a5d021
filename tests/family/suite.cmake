# A family that exists only in FLASHGEN_TEMPLATE_DIR is packed, and then run without the templates.
add_executable(run_family family/run.c)
target_include_directories(run_family SYSTEM PRIVATE "${FLASHGEN_CUDA_INCLUDE}")
target_link_libraries(run_family PRIVATE flashgen-rt ${CMAKE_DL_LIBS})

function(flashgen_family_test pack_label label)
  set(pack "${CMAKE_CURRENT_BINARY_DIR}/family.${label}.fgpack")
  add_test(NAME ${pack_label}.pack_family
           COMMAND flashgen_cli pack -o "${pack}" --arch sm_90a --pass decode --d 128
                   --kv-dtype e4m3 --nk 512)
  set_tests_properties(${pack_label}.pack_family PROPERTIES LABELS ${pack_label}
                       FIXTURES_SETUP family_${label}
                       ENVIRONMENT "${cache};${ARGN};FLASHGEN_TEMPLATE_DIR=${CMAKE_CURRENT_LIST_DIR}")
  add_test(NAME ${label}.family COMMAND run_family)
  set_tests_properties(${label}.family PROPERTIES LABELS ${label} SKIP_RETURN_CODE 77
                       FIXTURES_REQUIRED family_${label} ENVIRONMENT "${ARGN};FLASHGEN_PACKS=${pack}")
endfunction()
flashgen_family_test(emulated emulated ${emulator})
flashgen_family_test(host gpu)
