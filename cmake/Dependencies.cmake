# A C++ library comes from the environment, such as conda-forge's or Debian's packages, or else by a pinned download.
include("${CMAKE_CURRENT_LIST_DIR}/Download.cmake")

# The arguments after `kind`, which is CONFIG or MODULE, are those of rankwise_download.
macro(rankwise_require package kind)
  find_package(${package} ${kind} QUIET)
  if(NOT ${package}_FOUND)
    rankwise_download(${ARGN})
    find_package(${package} ${kind} REQUIRED)
  endif()
endmacro()

rankwise_require(CLI11 CONFIG cli11 libcli11-dev https://github.com/CLIUtils/CLI11/archive/refs/tags/v2.4.1.tar.gz
                 73b7ec52261ce8fe980a29df6b4ceb66243bb0b779451dbd3d014cfec9fdbb58
                 CLI11_BUILD_TESTS=OFF CLI11_BUILD_EXAMPLES=OFF CLI11_BUILD_DOCS=OFF)
rankwise_require(fmt CONFIG fmt libfmt-dev https://github.com/fmtlib/fmt/archive/refs/tags/10.1.1.tar.gz
                 78b8c0a72b1c35e4443a7e308df52498252d1cefc2b08c9a97bc9ee6cfe61f8b FMT_TEST=OFF FMT_DOC=OFF)
rankwise_require(hwy CONFIG highway libhwy-dev https://github.com/google/highway/archive/refs/tags/1.2.0.tar.gz
                 7e0be78b8318e8bdbf6fa545d2ecb4c90f947df03f7aadc42c1967f019e63343
                 HWY_ENABLE_TESTS=OFF HWY_ENABLE_EXAMPLES=OFF HWY_ENABLE_CONTRIB=OFF)
rankwise_require(nlohmann_json CONFIG json nlohmann-json3-dev
                 https://github.com/nlohmann/json/archive/refs/tags/v3.11.3.tar.gz
                 0d8ef5af7f9794e3263480193c491549b2ba6cc74bb018906202ada498a79406 JSON_BuildTests=OFF)
rankwise_require(EXPAT MODULE expat libexpat1-dev
                 https://github.com/libexpat/libexpat/releases/download/R_2_8_5/expat-2.8.5.tar.xz
                 1e727b8933ec51a77a9a9d9afcf8e688bce45d907c13e36ab7393fe36e703182 EXPAT_SHARED_LIBS=OFF
                 EXPAT_BUILD_TESTS=OFF EXPAT_BUILD_EXAMPLES=OFF EXPAT_BUILD_TOOLS=OFF EXPAT_BUILD_DOCS=OFF)
rankwise_require(ZLIB MODULE zlib zlib1g-dev https://github.com/madler/zlib/releases/download/v1.3.1/zlib-1.3.1.tar.gz
                 9a93b2b7dfdac77ceba5a558a580e74667dd6fede4585b91eefb60f03b72df23 ZLIB_BUILD_EXAMPLES=OFF)

# Releases of RE2 that need Abseil say so in a CMake package. Debian's is older, and has neither.
find_package(re2 CONFIG QUIET)
if(NOT re2_FOUND)
  find_path(RE2_INCLUDE re2/re2.h)
  find_library(RE2_LIBRARY re2)
  if(RE2_INCLUDE AND RE2_LIBRARY)
    add_library(re2::re2 UNKNOWN IMPORTED)
    set_target_properties(re2::re2 PROPERTIES IMPORTED_LOCATION "${RE2_LIBRARY}"
                                              INTERFACE_INCLUDE_DIRECTORIES "${RE2_INCLUDE}")
  else()
    rankwise_require(re2 CONFIG re2 libre2-dev https://github.com/google/re2/archive/refs/tags/2022-06-01.tar.gz
                     f89c61410a072e5cbcf8c27e3a778da7d6fd2f2b5b1445cd4f4508bee946ab0f RE2_BUILD_TESTING=OFF)
  endif()
endif()

find_path(XXHASH_INCLUDE xxhash.h)
if(NOT XXHASH_INCLUDE)
  rankwise_unpack(xxhash libxxhash-dev https://github.com/Cyan4973/xxHash/archive/refs/tags/v0.8.3.tar.gz
                  aae608dfe8213dfd05d909a57718ef82f30722c392344583d3f39050c7f29a80)
  file(COPY "${source}/xxhash.h" DESTINATION "${RANKWISE_LIBRARIES}/include")
  find_path(XXHASH_INCLUDE xxhash.h REQUIRED)
endif()
add_library(rankwise_xxhash INTERFACE)
target_include_directories(rankwise_xxhash SYSTEM INTERFACE "${XXHASH_INCLUDE}")

# Debian's CMake package for libzip fails unless its command-line tools are installed too.
find_path(ZIP_INCLUDE zip.h)
if(NOT ZIP_INCLUDE)
  rankwise_download(libzip libzip-dev https://github.com/nih-at/libzip/releases/download/v1.11.3/libzip-1.11.3.tar.xz
                    9509d878ba788271c8b5abca9cfde1720f075335686237b7e9a9e7210fe67c1b
                    "ZLIB_INCLUDE_DIR=${ZLIB_INCLUDE_DIR}" "ZLIB_LIBRARY=${ZLIB_LIBRARIES}"
                    ENABLE_BZIP2=OFF ENABLE_LZMA=OFF ENABLE_ZSTD=OFF ENABLE_OPENSSL=OFF ENABLE_GNUTLS=OFF
                    ENABLE_MBEDTLS=OFF BUILD_TOOLS=OFF BUILD_REGRESS=OFF BUILD_OSSFUZZ=OFF BUILD_EXAMPLES=OFF
                    BUILD_DOC=OFF)
  find_path(ZIP_INCLUDE zip.h REQUIRED)
endif()
find_library(ZIP_LIBRARY zip REQUIRED)
add_library(rankwise_zip INTERFACE)
target_include_directories(rankwise_zip SYSTEM INTERFACE "${ZIP_INCLUDE}")
target_link_libraries(rankwise_zip INTERFACE "${ZIP_LIBRARY}" ${ZLIB_LIBRARIES})

# It has no CMake build to download.
find_path(DW_INCLUDE elfutils/libdwfl.h)
find_library(DW_LIBRARY dw)
add_library(rankwise_dw INTERFACE)
if(DW_INCLUDE AND DW_LIBRARY)
  target_include_directories(rankwise_dw SYSTEM INTERFACE "${DW_INCLUDE}")
  target_link_libraries(rankwise_dw INTERFACE "${DW_LIBRARY}")
else()
  message(WARNING "libdw is not installed (on Debian: libdw-dev), so reports will show no native stack frames.")
  target_compile_definitions(rankwise_dw INTERFACE RANKWISE_WITHOUT_LIBDW)
endif()
