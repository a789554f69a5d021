flashgen_test(primitives LABELS emulated gpu ARGUMENTS "${CMAKE_CURRENT_LIST_DIR}")
