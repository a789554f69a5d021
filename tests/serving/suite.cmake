foreach(name decode requests append)
  flashgen_test(${name} SOURCE serving/test_${name}.c LABELS emulated gpu)
endforeach()
flashgen_test(spills SOURCE serving/test_spills.c LABELS host)
