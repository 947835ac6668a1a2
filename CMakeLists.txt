cmake_minimum_required(VERSION 3.25)
project(rankwise VERSION 0.1.0 LANGUAGES CXX)

option(RANKWISE_DEVELOP "Build the tests and benchmarks, and treat warnings as errors" OFF)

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

find_program(CCACHE ccache)
if(CCACHE AND RANKWISE_DEVELOP)
  set(CMAKE_CXX_COMPILER_LAUNCHER "${CCACHE}")
endif()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(Threads REQUIRED)
include(cmake/Dependencies.cmake)
include(cmake/Torch.cmake)

# One library per folder of src/. A folder may link only those declared before it.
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
rankwise_layer(trace rankwise_compare rankwise_xxhash)
rankwise_layer(parity rankwise_trace rankwise_report)
rankwise_layer(blame rankwise_trace rankwise_report)
rankwise_layer(triage rankwise_blame re2::re2 EXPAT::EXPAT ZLIB::ZLIB)
rankwise_layer(launch rankwise_blame)
rankwise_layer(run rankwise_launch rankwise_dw ${CMAKE_DL_LIBS})
rankwise_layer(check rankwise_checkpoint rankwise_parity rankwise_launch rankwise_blame)
rankwise_layer(suite rankwise_run)
rankwise_layer(trials rankwise_tensor)
rankwise_layer(links rankwise_trials rankwise_run)
rankwise_layer(probe rankwise_trials rankwise_blame rankwise_torch)
rankwise_layer(record rankwise_trace rankwise_torch)
rankwise_layer(watch rankwise_trace rankwise_torch)
rankwise_layer(aten rankwise_tensor rankwise_torch)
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
set_property(SOURCE src/launch/package_file.cpp PROPERTY COMPILE_DEFINITIONS
             RANKWISE_SOURCE_PACKAGE="${PROJECT_SOURCE_DIR}/python/rankwise"
             RANKWISE_PYTHON_NAME="python${Python_VERSION_MAJOR}.${Python_VERSION_MINOR}")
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
target_compile_definitions(rankwise PRIVATE RANKWISE_VERSION="${PROJECT_VERSION}"
                                            RANKWISE_BUILD_PYTHON="${Python_EXECUTABLE}")

# The command loads this only to read logs, which spares its other uses the start-up of RE2.
add_library(_triage MODULE src/triage/module/entry.cpp)
target_link_libraries(_triage PRIVATE rankwise_triage)
target_link_options(_triage PRIVATE LINKER:--as-needed)
set_target_properties(_triage PROPERTIES PREFIX "")
add_dependencies(rankwise _triage)

pybind11_add_module(_launcher NO_EXTRAS src/bindings/launcher.cpp)
target_link_libraries(_launcher PRIVATE rankwise_run)
pybind11_add_module(_recorder NO_EXTRAS src/bindings/recorder.cpp)
target_link_libraries(_recorder PRIVATE rankwise_record rankwise_torch_python)
pybind11_add_module(_watcher NO_EXTRAS src/bindings/watcher.cpp)
target_link_libraries(_watcher PRIVATE rankwise_watch rankwise_torch_python)
pybind11_add_module(_comparer NO_EXTRAS src/bindings/comparer.cpp)
target_link_libraries(_comparer PRIVATE rankwise_testing rankwise_torch_python)
pybind11_add_module(_links NO_EXTRAS src/bindings/links.cpp)
target_link_libraries(_links PRIVATE rankwise_probe rankwise_torch_python)
pybind11_add_module(_comm NO_EXTRAS src/bindings/backend.cpp)
target_link_libraries(_comm PRIVATE rankwise_comm rankwise_torch_python)
pybind11_add_module(_suite NO_EXTRAS src/bindings/suite.cpp)
target_link_libraries(_suite PRIVATE rankwise_suite)

if(SKBUILD_STATE STREQUAL "editable")
  install(FILES cmake/rankwise_editable.pth DESTINATION .)
endif()
if(SKBUILD)
  install(TARGETS rankwise DESTINATION "${SKBUILD_SCRIPTS_DIR}")
  install(TARGETS _launcher _suite _links _recorder _triage _watcher _comparer _comm DESTINATION rankwise)
endif()

if(RANKWISE_DEVELOP)
  find_package(GTest CONFIG REQUIRED)
  file(GLOB test_sources CONFIGURE_DEPENDS tests/*/*_test.cpp)
  file(GLOB torch_test_sources CONFIGURE_DEPENDS tests/testing/*_test.cpp)
  list(REMOVE_ITEM test_sources ${torch_test_sources})
  add_executable(rankwise_tests EXCLUDE_FROM_ALL ${test_sources} src/record/perturb.cpp)
  target_include_directories(rankwise_tests PRIVATE tests)
  target_compile_options(rankwise_tests PRIVATE -O0)
  target_link_libraries(rankwise_tests PRIVATE rankwise_links rankwise_suite rankwise_check rankwise_triage
                                               rankwise_shm GTest::gmock GTest::gtest_main)

  # Apart from the others, which need not load LibTorch.
  add_executable(rankwise_torch_tests EXCLUDE_FROM_ALL ${torch_test_sources})
  target_compile_options(rankwise_torch_tests PRIVATE -O0)
  target_include_directories(rankwise_torch_tests PRIVATE tests)
  target_link_libraries(rankwise_torch_tests PRIVATE rankwise::testing rankwise::gtest GTest::gmock GTest::gtest_main)

  add_subdirectory(tests/ranktest)
  add_subdirectory(tests/shm)
  add_subdirectory(tests/comm)
  add_custom_target(test_programs DEPENDS rankwise_tests rankwise_torch_tests planted_tests shm_thread_tests comm_probe
                                          sum_example)

  # `make fuzz` builds these with Clang. This only tells clang-tidy how to read them.
  file(GLOB fuzz_sources CONFIGURE_DEPENDS tests/fuzz/*_fuzz.cpp)
  add_library(fuzz_targets OBJECT EXCLUDE_FROM_ALL ${fuzz_sources})
  target_link_libraries(fuzz_targets PRIVATE rankwise_check rankwise_triage)

  find_package(benchmark CONFIG REQUIRED)
  add_executable(distance_bench EXCLUDE_FROM_ALL bench/distance_bench.cpp)
  target_link_libraries(distance_bench PRIVATE rankwise_compare benchmark::benchmark)
  if(MPI_CXX_FOUND)
    add_executable(collectives_bench EXCLUDE_FROM_ALL bench/collectives_bench.cpp)
    target_link_libraries(collectives_bench PRIVATE rankwise::comm MPI::MPI_CXX benchmark::benchmark)
  endif()
endif()
