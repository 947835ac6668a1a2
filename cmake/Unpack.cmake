# Unpacks the packages of missing libraries into the build folder, and installs their shared libraries with Rankwise.
set(RANKWISE_DOWNLOADS "${PROJECT_BINARY_DIR}/downloads" CACHE PATH
    "Where Debian's packages of missing libraries are kept. Fill it beforehand to build with no network.")
set(RANKWISE_LIBRARIES "${PROJECT_BINARY_DIR}/libraries")
set(RANKWISE_LIBRARY_PATH "${RANKWISE_LIBRARIES}/lib/${CMAKE_LIBRARY_ARCHITECTURE}:${RANKWISE_LIBRARIES}/lib")
list(PREPEND CMAKE_PREFIX_PATH "${RANKWISE_LIBRARIES}")

# The arguments are the names of Debian's packages, if any are missing.
function(rankwise_unpack_libraries)
  if(ARGN)
    list(JOIN ARGN " " names)
    message(STATUS "Unpacking the C++ libraries that are not installed: ${names}")
    execute_process(COMMAND "${CMAKE_COMMAND}" -E env "CXX=${CMAKE_CXX_COMPILER}"
                            bash "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../requirements/unpack_libraries.sh"
                            "${RANKWISE_LIBRARIES}" "${RANKWISE_DOWNLOADS}" ${ARGN} RESULT_VARIABLE status)
    if(NOT status EQUAL 0)
      message(FATAL_ERROR "These C++ libraries are not installed, and their packages could not be unpacked: ${names}. "
                          "Install those packages of Debian's, or your system's equivalents; or name a prefix that has "
                          "them in CMAKE_PREFIX_PATH; or run requirements/unpack_libraries.sh PREFIX FOLDER on a "
                          "machine that reaches the packages, and name a copy of FOLDER in RANKWISE_DOWNLOADS.")
    endif()
  endif()
  # An unpacked library has no run path for its own dependencies. It inherits a DT_RPATH, but not a DT_RUNPATH.
  if(EXISTS "${RANKWISE_LIBRARIES}")
    add_link_options(LINKER:--disable-new-dtags "LINKER:-rpath-link,${RANKWISE_LIBRARY_PATH}")
  endif()
endfunction()

# Moves the unpacked libraries out of the list `files`. Sets `result` to those and to the unpacked libraries that they
# load, each under the name that the dynamic loader looks for.
function(rankwise_take_unpacked files result)
  set(unpacked "")
  foreach(file IN LISTS ${files})
    cmake_path(IS_PREFIX RANKWISE_LIBRARIES "${file}" is_unpacked)
    if(is_unpacked)
      list(REMOVE_ITEM ${files} "${file}")
      list(APPEND unpacked "${file}")
    endif()
  endforeach()
  if(unpacked)
    set(probe "${PROJECT_BINARY_DIR}/CMakeFiles/unpacked.so")
    execute_process(COMMAND "${CMAKE_CXX_COMPILER}" -shared -o "${probe}" -Wl,--no-as-needed,--disable-new-dtags
                            -Xlinker "-rpath=${RANKWISE_LIBRARY_PATH}" ${unpacked} COMMAND_ERROR_IS_FATAL ANY)
    execute_process(COMMAND ldd "${probe}" OUTPUT_VARIABLE loaded COMMAND_ERROR_IS_FATAL ANY)
    string(REGEX MATCHALL "=> [^\n]+" loaded "${loaded}")
    list(TRANSFORM loaded REPLACE "^=> (.+) \\(0x.*" "\\1")
    list(FILTER unpacked INCLUDE REGEX "\\.a$")
    foreach(file IN LISTS loaded)
      cmake_path(IS_PREFIX RANKWISE_LIBRARIES "${file}" is_unpacked)
      if(is_unpacked)
        list(APPEND unpacked "${file}")
      endif()
    endforeach()
  endif()
  set(${result} "${unpacked}")
  return(PROPAGATE ${files} ${result})
endfunction()

# Installs the files that the links in `files` lead to, under the links' names, because a wheel cannot hold links.
# Further arguments are those of install().
function(rankwise_install_unpacked files)
  foreach(file IN LISTS files)
    cmake_path(GET file FILENAME name)
    file(REAL_PATH "${file}" file)
    install(FILES "${file}" RENAME "${name}" ${ARGN})
  endforeach()
endfunction()
