add_executable(parallel_tests EXCLUDE_FROM_ALL ${parallel_test_sources})
target_compile_options(parallel_tests PRIVATE -O0)
target_include_directories(parallel_tests PRIVATE .. "${PROJECT_SOURCE_DIR}/examples")
target_precompile_headers(parallel_tests PRIVATE <gmock/gmock.h> <torch/nn/module.h>
                          <torch/csrc/distributed/c10d/Backend.hpp>)
target_link_libraries(parallel_tests PRIVATE rankwise::parallel rankwise::gtest GTest::gmock GTest::gtest_main)
set_target_properties(parallel_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")

add_executable(planted_trainer EXCLUDE_FROM_ALL planted_trainer.cpp)
target_compile_options(planted_trainer PRIVATE -O0)
target_link_libraries(planted_trainer PRIVATE rankwise::parallel)
