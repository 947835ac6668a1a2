cmake_minimum_required(VERSION 3.25)
project(rankwise VERSION 0.1.0 LANGUAGES CXX)

option(RANKWISE_DEVELOP "Build the tests and benchmarks, and treat warnings as errors" OFF)
option(RANKWISE_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${RANKWISE_DEVELOP})
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
add_compile_options(-Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wno-sign-conversion
                    -Wno-missing-field-initializers)
# It takes the value of an empty std::optional for one that is read.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  add_compile_options(-Wno-maybe-uninitialized)
endif()
if(RANKWISE_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -O0 -g1 -U_FORTIFY_SOURCE)
  add_link_options(-fsanitize=address,undefined)
endif()

find_program(CCACHE ccache)
if(CCACHE AND RANKWISE_DEVELOP)
  set(CMAKE_CXX_COMPILER_LAUNCHER "${CCACHE}")
endif()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED HINTS "${Python_SITELIB}/pybind11")
find_package(Threads REQUIRED)
include(cmake/Dependencies.cmake)
include(cmake/Torch.cmake)

# One library per folder of src/. Its files are compiled in batches, because most of their time goes to headers.
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 12)
function(rankwise_layer name)
  file(GLOB sources CONFIGURE_DEPENDS "src/${name}/*.cpp")
  add_library(rankwise_${name} STATIC ${sources})
  target_include_directories(rankwise_${name} PUBLIC src)
  target_link_libraries(rankwise_${name} PUBLIC ${ARGN})
endfunction()

rankwise_layer(tensor fmt::fmt nlohmann_json::nlohmann_json rankwise_zip)
rankwise_layer(compare rankwise_tensor hwy::hwy Threads::Threads)
rankwise_layer(report rankwise_tensor)
rankwise_layer(diagnose rankwise_compare rankwise_report)
rankwise_layer(checkpoint rankwise_diagnose)
rankwise_layer(trace rankwise_tensor hwy::hwy rankwise_xxhash)
rankwise_layer(parity rankwise_trace rankwise_compare rankwise_report)
rankwise_layer(blame rankwise_trace rankwise_report)
rankwise_layer(triage rankwise_blame re2::re2 EXPAT::EXPAT ZLIB::ZLIB)
rankwise_layer(launch rankwise_blame)
rankwise_layer(run rankwise_launch rankwise_dw ${CMAKE_DL_LIBS})
rankwise_layer(check rankwise_checkpoint rankwise_parity rankwise_launch rankwise_blame)
rankwise_layer(suite rankwise_run)
rankwise_layer(trials rankwise_tensor)
rankwise_layer(links rankwise_trials rankwise_run)
rankwise_layer(aten rankwise_tensor rankwise_torch)
rankwise_layer(probe rankwise_trials rankwise_blame rankwise_aten)
rankwise_layer(record rankwise_trace rankwise_compare rankwise_aten)
rankwise_layer(watch rankwise_trace rankwise_torch)
rankwise_layer(testing rankwise_diagnose rankwise_aten)
target_include_directories(rankwise_testing PUBLIC include)
target_compile_features(rankwise_testing PUBLIC cxx_std_20)
add_library(rankwise::testing ALIAS rankwise_testing)
include(cmake/Runtime.cmake)
find_package(GTest CONFIG QUIET)
if(TARGET GTest::gtest)
  rankwise_layer(ranktest rankwise_suite rankwise_torch GTest::gtest)
  set_target_properties(rankwise_ranktest PROPERTIES EXCLUDE_FROM_ALL ON)
  target_include_directories(rankwise_ranktest PUBLIC include)
  target_compile_features(rankwise_ranktest PUBLIC cxx_std_20)
  add_library(rankwise::gtest ALIAS rankwise_ranktest)
endif()
set_source_files_properties(src/record/perturb.cpp src/compare/spread.cpp src/trace/signed_sums.cpp
                            PROPERTIES COMPILE_OPTIONS -O3)
set_property(SOURCE src/launch/package_file.cpp src/cli/python.cpp PROPERTY COMPILE_DEFINITIONS
             RANKWISE_SOURCE_PACKAGE="${PROJECT_SOURCE_DIR}/python/rankwise" RANKWISE_BUILD_PYTHON="${Python_EXECUTABLE}"
             RANKWISE_PYTHON_NAME="python${Python_VERSION_MAJOR}.${Python_VERSION_MINOR}")
# Highway includes the first again for each instruction set. The others would make every program load libzip.
set_source_files_properties(src/compare/kernel.cpp src/tensor/npy.cpp src/tensor/zip_archive.cpp
                            PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# A fused multiply-add would round the tolerance otherwise than PyTorch does.
set_source_files_properties(src/compare/close_kernel.cpp src/compare/close_scalar.cpp
                            PROPERTIES COMPILE_OPTIONS "-O3;-ffp-contract=off")

# The command carries this library inside itself, and preloads it into programs of any language.
add_library(crash_handler MODULE src/run/preload/crash_handler.cpp)
target_include_directories(crash_handler PRIVATE src)
target_compile_options(crash_handler PRIVATE -fno-exceptions -fno-sanitize=all)
target_link_options(crash_handler PRIVATE -fno-sanitize=all -s LINKER:-z,now LINKER:--as-needed)
set_target_properties(crash_handler PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
add_dependencies(rankwise_run crash_handler)
set_source_files_properties(src/run/crash_watch.cpp PROPERTIES
                            COMPILE_DEFINITIONS RANKWISE_CRASH_HANDLER="${PROJECT_BINARY_DIR}/libcrash_handler.so"
                            OBJECT_DEPENDS "${PROJECT_BINARY_DIR}/libcrash_handler.so")

file(GLOB cli_sources CONFIGURE_DEPENDS src/cli/*.cpp)
add_executable(rankwise ${cli_sources})
target_link_libraries(rankwise PRIVATE rankwise_links rankwise_run rankwise_check CLI11::CLI11)
target_compile_definitions(rankwise PRIVATE RANKWISE_VERSION="${PROJECT_VERSION}")

# The command loads this only to read logs, which spares its other uses the start-up of RE2.
add_library(_triage MODULE src/triage/module/entry.cpp)
target_link_libraries(_triage PRIVATE rankwise_triage)
target_link_options(_triage PRIVATE LINKER:--as-needed)
set_target_properties(_triage PROPERTIES PREFIX "")
add_dependencies(rankwise _triage)

pybind11_add_module(_launcher NO_EXTRAS src/bindings/launcher.cpp)
target_link_libraries(_launcher PRIVATE rankwise_run)
rankwise_torch_module(_recorder src/bindings/recorder.cpp rankwise_record)
rankwise_torch_module(_watcher src/bindings/watcher.cpp rankwise_watch)
rankwise_torch_module(_comparer src/bindings/comparer.cpp rankwise_testing)
rankwise_torch_module(_links src/bindings/links.cpp rankwise_probe)
rankwise_torch_module(_comm src/bindings/backend.cpp rankwise_comm)
pybind11_add_module(_suite NO_EXTRAS src/bindings/suite.cpp)
target_link_libraries(_suite PRIVATE rankwise_suite)

include(cmake/Install.cmake)
if(RANKWISE_DEVELOP)
  include(cmake/Develop.cmake)
endif()
