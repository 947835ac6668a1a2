# Builds a pinned release of a library that the system lacks, as static code under RANKWISE_LIBRARIES.
set(RANKWISE_DOWNLOADS "${PROJECT_BINARY_DIR}/downloads" CACHE PATH
    "Where the archives of missing libraries are kept. Fill it beforehand to build with no network.")
set(RANKWISE_LIBRARIES "${PROJECT_BINARY_DIR}/libraries")
list(PREPEND CMAKE_PREFIX_PATH "${RANKWISE_LIBRARIES}")

# Sets `source`. A folder NAME in RANKWISE_DOWNLOADS is taken as it is.
function(rankwise_unpack name debian url sha256)
  set(source "${RANKWISE_DOWNLOADS}/${name}")
  set(source "${source}" PARENT_SCOPE)
  if(EXISTS "${source}")
    return()
  endif()
  set(archive "${source}.archive")
  if(NOT EXISTS "${archive}")
    message(STATUS "${name} is not installed, so it is downloaded from ${url}")
    file(DOWNLOAD "${url}" "${archive}.part" STATUS status TLS_VERIFY ON INACTIVITY_TIMEOUT 60)
    list(POP_FRONT status code)
    if(NOT code EQUAL 0)
      file(REMOVE "${archive}.part")
      message(FATAL_ERROR "${name} is not installed, and ${url} cannot be downloaded: ${status}. Install it (on "
                          "Debian: ${debian}; requirements/debian.txt lists all that is needed), or save that file as "
                          "${name}.archive in a folder and name the folder in RANKWISE_DOWNLOADS.")
    endif()
    file(RENAME "${archive}.part" "${archive}")
  endif()
  file(SHA256 "${archive}" found)
  if(NOT found STREQUAL sha256)
    message(FATAL_ERROR "${archive} has the SHA-256 ${found}, expected ${sha256}. Remove it, and try again.")
  endif()
  file(REMOVE_RECURSE "${source}.part")
  file(ARCHIVE_EXTRACT INPUT "${archive}" DESTINATION "${source}.part")
  file(GLOB top "${source}.part/*")
  file(RENAME "${top}" "${source}")
  file(REMOVE_RECURSE "${source}.part")
endfunction()

# Further arguments are the library's own CMake options.
function(rankwise_download name debian url sha256)
  rankwise_unpack(${name} ${debian} "${url}" ${sha256})
  message(STATUS "Building ${name}")
  set(folder "${RANKWISE_LIBRARIES}-build/${name}")
  list(TRANSFORM ARGN PREPEND -D)
  execute_process(
    COMMAND "${CMAKE_COMMAND}" -S "${source}" -B "${folder}" -G "${CMAKE_GENERATOR}" -Wno-dev --no-warn-unused-cli
            "-DCMAKE_MAKE_PROGRAM=${CMAKE_MAKE_PROGRAM}" "-DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}"
            "-DCMAKE_INSTALL_PREFIX=${RANKWISE_LIBRARIES}" -DCMAKE_INSTALL_LIBDIR=lib -DCMAKE_BUILD_TYPE=Release
            -DCMAKE_POSITION_INDEPENDENT_CODE=ON -DCMAKE_POLICY_VERSION_MINIMUM=3.5 -DBUILD_SHARED_LIBS=OFF
            -DBUILD_TESTING=OFF ${ARGN}
    OUTPUT_QUIET COMMAND_ERROR_IS_FATAL ANY)
  execute_process(COMMAND "${CMAKE_COMMAND}" --build "${folder}" --target install COMMAND_ERROR_IS_FATAL ANY)
  # zlib always makes one, and it would not be installed with Rankwise.
  file(GLOB shared "${RANKWISE_LIBRARIES}/lib/*.so*")
  if(shared)
    file(REMOVE ${shared})
  endif()
endfunction()
