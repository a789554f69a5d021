# Fills flashgen/native at install time. CMakeLists.txt sets library, programs, lua, patchelf and
# licenses, the folder of that name in the wheel's metadata.
set(native "${CMAKE_INSTALL_PREFIX}/flashgen/native")
file(MAKE_DIRECTORY "${native}" "${licenses}")

function(patch)
  execute_process(COMMAND "${patchelf}" ${ARGN} COMMAND_ERROR_IS_FATAL ANY)
endfunction()

function(place path name)
  file(REAL_PATH "${path}" path)
  file(COPY_FILE "${path}" "${native}/${name}")
  file(CHMOD "${native}/${name}" PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ
                                             GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
endfunction()

# Copies the notice of the system's package for a library, such as libzstd1 for libzstd.so.1.
function(place_licence name)
  string(REGEX REPLACE "^lib([a-z]+).*" "\\1" stem "${name}")
  string(REPLACE "lua" "lua5.4-" debian "${stem}")
  file(GLOB notices "/usr/share/doc/lib${debian}[0-9]/copyright" "/usr/share/licenses/*${stem}*/*")
  if(NOT notices)
    message(WARNING "No licence was found for ${name}; add it before you publish this wheel.")
  endif()
  foreach(notice IN LISTS notices)
    get_filename_component(file "${notice}" NAME)
    file(COPY_FILE "${notice}" "${licenses}/${stem}-${file}")
  endforeach()
endfunction()

# It gets a name of its own, or other modules in the process would be given our copy.
function(bundle path name)
  string(REGEX REPLACE "^lib" "libflashgen-" private "${name}")
  place("${path}" ${private})
  place_licence(${name})
  patch(--set-soname ${private} "${native}/${private}")
  set(renames ${renames} --replace-needed ${name} ${private} PARENT_SCOPE)
endfunction()

file(GET_RUNTIME_DEPENDENCIES LIBRARIES "${library}" EXECUTABLES ${programs}
     RESOLVED_DEPENDENCIES_VAR needed
     PRE_INCLUDE_REGEXES "^lib(jansson|zstd|xxhash|popt)" PRE_EXCLUDE_REGEXES .)

foreach(path IN LISTS needed)
  get_filename_component(name "${path}" NAME)
  bundle("${path}" ${name})
endforeach()
bundle("${lua}" liblua5.4.so.0) # gen/lua/lua_api.c opens it by its private name

foreach(path IN LISTS library programs)
  get_filename_component(name "${path}" NAME)
  string(REGEX REPLACE "(so[.][0-9]+).*" "\\1" name "${name}")
  place("${path}" ${name})
  execute_process(COMMAND strip "${native}/${name}")
  patch(${renames} "${native}/${name}")
  patch(--set-rpath "$ORIGIN" "${native}/${name}")
endforeach()
