# The C++ libraries come from the environment: conda-forge's, or the system's development packages.
find_package(CLI11 CONFIG QUIET)
find_package(fmt CONFIG QUIET)
find_package(hwy CONFIG QUIET)
find_package(nlohmann_json CONFIG QUIET)
find_path(XXHASH_INCLUDE xxhash.h)

set(missing "")
foreach(package CLI11 fmt hwy nlohmann_json)
  if(NOT ${package}_FOUND)
    list(APPEND missing ${package})
  endif()
endforeach()
if(NOT XXHASH_INCLUDE)
  list(APPEND missing xxHash)
endif()
if(missing)
  message(FATAL_ERROR "Missing C++ libraries: ${missing}. requirements/debian.txt lists Debian's packages for them, "
                      "and environment.yml conda-forge's.")
endif()

add_library(rankwise_xxhash INTERFACE)
target_include_directories(rankwise_xxhash SYSTEM INTERFACE "${XXHASH_INCLUDE}")
