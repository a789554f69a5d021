flashgen_test(schema LABELS host)
flashgen_test(pack LABELS host ARGUMENTS "${fixtures}")
flashgen_test(api LABELS emulated)
target_link_libraries(test_api PRIVATE emulator)
