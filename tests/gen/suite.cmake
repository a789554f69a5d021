foreach(name defaults generator cache numbers)
  flashgen_test(${name} LABELS host)
endforeach()
flashgen_test(search LABELS host ARGUMENTS "${fixtures}")
