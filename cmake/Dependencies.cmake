# The C++ libraries come from the environment: conda-forge's, or the system's development packages.
find_package(CLI11 CONFIG QUIET)
find_package(fmt CONFIG QUIET)
find_package(hwy CONFIG QUIET)
find_package(nlohmann_json CONFIG QUIET)
find_path(XXHASH_INCLUDE xxhash.h)
# Debian's CMake package for libzip fails unless its command-line tools are installed too.
find_path(ZIP_INCLUDE zip.h)
find_library(ZIP_LIBRARY zip)

set(missing "")
foreach(package CLI11 fmt hwy nlohmann_json)
  if(NOT ${package}_FOUND)
    list(APPEND missing ${package})
  endif()
endforeach()
if(NOT XXHASH_INCLUDE)
  list(APPEND missing xxHash)
endif()
if(NOT ZIP_INCLUDE OR NOT ZIP_LIBRARY)
  list(APPEND missing libzip)
endif()
if(missing)
  message(FATAL_ERROR "Missing C++ libraries: ${missing}. requirements/debian.txt lists Debian's packages for them, "
                      "and environment.yml conda-forge's.")
endif()

add_library(rankwise_xxhash INTERFACE)
target_include_directories(rankwise_xxhash SYSTEM INTERFACE "${XXHASH_INCLUDE}")

add_library(rankwise_zip INTERFACE)
target_include_directories(rankwise_zip SYSTEM INTERFACE "${ZIP_INCLUDE}")
target_link_libraries(rankwise_zip INTERFACE "${ZIP_LIBRARY}")
