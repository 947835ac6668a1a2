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
rankwise_layer(launch rankwise_blame)
rankwise_layer(check rankwise_checkpoint rankwise_parity rankwise_launch rankwise_blame)
rankwise_layer(record rankwise_trace rankwise_torch)
rankwise_layer(testing rankwise_diagnose rankwise_torch)
target_include_directories(rankwise_testing PUBLIC include)
target_compile_features(rankwise_testing PUBLIC cxx_std_20)
add_library(rankwise::testing ALIAS rankwise_testing)
set_source_files_properties(src/record/perturb.cpp src/compare/spread.cpp PROPERTIES COMPILE_OPTIONS -O3)
# A fused multiply-add would round the tolerance otherwise than PyTorch does.
set_source_files_properties(src/compare/close_kernel.cpp src/compare/close_scalar.cpp
                            PROPERTIES COMPILE_OPTIONS "-O3;-ffp-contract=off")

file(GLOB cli_sources CONFIGURE_DEPENDS src/cli/*.cpp)
add_executable(rankwise ${cli_sources})
target_link_libraries(rankwise PRIVATE rankwise_check CLI11::CLI11)
target_compile_definitions(rankwise PRIVATE RANKWISE_VERSION="${PROJECT_VERSION}"
                                            RANKWISE_BUILD_PYTHON="${Python_EXECUTABLE}")

pybind11_add_module(_launcher NO_EXTRAS src/bindings/launcher.cpp)
target_link_libraries(_launcher PRIVATE rankwise_launch)
pybind11_add_module(_recorder NO_EXTRAS src/bindings/recorder.cpp)
target_link_libraries(_recorder PRIVATE rankwise_record rankwise_torch_python)
pybind11_add_module(_comparer NO_EXTRAS src/bindings/comparer.cpp)
target_link_libraries(_comparer PRIVATE rankwise_testing rankwise_torch_python)

if(SKBUILD)
  install(TARGETS rankwise DESTINATION "${SKBUILD_SCRIPTS_DIR}")
  install(TARGETS _launcher _recorder _comparer DESTINATION rankwise)
endif()

if(RANKWISE_DEVELOP)
  find_package(GTest CONFIG REQUIRED)
  file(GLOB test_sources CONFIGURE_DEPENDS tests/*/*_test.cpp)
  file(GLOB torch_test_sources CONFIGURE_DEPENDS tests/testing/*_test.cpp)
  list(REMOVE_ITEM test_sources ${torch_test_sources})
  add_executable(rankwise_tests EXCLUDE_FROM_ALL ${test_sources} src/record/perturb.cpp)
  target_include_directories(rankwise_tests PRIVATE tests)
  target_compile_options(rankwise_tests PRIVATE -O0)
  target_link_libraries(rankwise_tests PRIVATE rankwise_check GTest::gmock GTest::gtest_main)

  # Apart from the others, which need not load LibTorch.
  add_executable(rankwise_torch_tests EXCLUDE_FROM_ALL ${torch_test_sources})
  target_compile_options(rankwise_torch_tests PRIVATE -O0)
  target_link_libraries(rankwise_torch_tests PRIVATE rankwise::testing GTest::gmock GTest::gtest_main)

  # `make fuzz` builds these with Clang. This only tells clang-tidy how to read them.
  file(GLOB fuzz_sources CONFIGURE_DEPENDS tests/fuzz/*_fuzz.cpp)
  add_library(fuzz_targets OBJECT EXCLUDE_FROM_ALL ${fuzz_sources})
  target_link_libraries(fuzz_targets PRIVATE rankwise_check)

  find_package(benchmark CONFIG REQUIRED)
  add_executable(distance_bench EXCLUDE_FROM_ALL bench/distance_bench.cpp)
  target_link_libraries(distance_bench PRIVATE rankwise_compare benchmark::benchmark)
endif()
