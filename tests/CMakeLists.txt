find_package(GTest CONFIG REQUIRED)
add_compile_options(-O0)
include_directories(.)

# Builds build/NAME from the files *_test.cpp of FOLDERS, in one batch for each folder.
function(rankwise_test_program name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "FOLDERS;LINK")
  add_executable(${name} EXCLUDE_FROM_ALL)
  foreach(folder IN LISTS arg_FOLDERS)
    file(GLOB sources CONFIGURE_DEPENDS "${folder}/*_test.cpp")
    target_sources(${name} PRIVATE ${sources})
    string(REGEX REPLACE "/.*" "" group "${folder}")
    set_source_files_properties(${sources} PROPERTIES UNITY_GROUP "${group}")
  endforeach()
  set_target_properties(${name} PROPERTIES UNITY_BUILD_MODE GROUP RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
  target_link_libraries(${name} PRIVATE ${arg_LINK} GTest::gmock GTest::gtest_main)
endfunction()

rankwise_test_program(rankwise_tests
  FOLDERS base process process/sandbox report tensor tensor/io tensor/compare tensor/diagnose tensor/checkpoint
          failure/blame failure/collectives failure/evidence failure/logs failure/links failure/run
          check/record check/trace check/judge check/driver testing/multirank runtime/backend/shm runtime/pipeline
  LINK rankwise_check_driver rankwise_failure_links rankwise_failure_logs rankwise_testing_multirank
       rankwise_runtime_backend_shm rankwise_runtime_pipeline_schedule)
target_sources(rankwise_tests PRIVATE ../src/check/record/perturb.cpp)

# Apart from the others, which need not load LibTorch.
rankwise_test_program(rankwise_torch_tests FOLDERS testing/assert_close LINK rankwise::testing rankwise::gtest)

rankwise_test_program(parallel_tests FOLDERS runtime/trainer LINK rankwise::parallel rankwise::gtest)
target_compile_definitions(parallel_tests PRIVATE RANKWISE_VERSION_ONE="${CMAKE_CURRENT_SOURCE_DIR}/release/version-1")
target_include_directories(parallel_tests PRIVATE ../examples)
add_executable(planted_trainer EXCLUDE_FROM_ALL runtime/trainer/planted_trainer.cpp)
target_link_libraries(planted_trainer PRIVATE rankwise::parallel)

add_library(toy_device OBJECT EXCLUDE_FROM_ALL device/toy_device.cpp)
target_link_libraries(toy_device PUBLIC rankwise_torch)
rankwise_test_program(rpc_tests FOLDERS runtime/rpc device LINK rankwise::rpc rankwise::testing rankwise::gtest toy_device)
set_target_properties(rpc_tests PROPERTIES UNITY_BUILD_MODE BATCH)

rankwise_torch_module(comm_probe runtime/backend/probe.cpp rankwise::comm)
set_target_properties(comm_probe PROPERTIES EXCLUDE_FROM_ALL ON)

# The shared-memory collectives again, under ThreadSanitizer, with ranks as threads.
rankwise_test_program(shm_thread_tests FOLDERS runtime/backend/shm/threads LINK rankwise_tensor rankwise_xxhash hwy::hwy)
get_target_property(shm_sources rankwise_runtime_backend_shm SOURCES)
target_sources(shm_thread_tests PRIVATE ${shm_sources})
set_target_properties(shm_thread_tests PROPERTIES UNITY_BUILD_MODE BATCH)
target_compile_definitions(shm_thread_tests PRIVATE HWY_COMPILE_ONLY_STATIC)
if(NOT RANKWISE_SANITIZE) # A program cannot have both.
  target_compile_options(shm_thread_tests PRIVATE -fsanitize=thread -O1 -g1)
  target_link_options(shm_thread_tests PRIVATE -fsanitize=thread)
endif()

add_subdirectory(testing/multirank/gtest)
add_custom_target(test_programs DEPENDS rankwise_tests rankwise_torch_tests planted_tests shm_thread_tests comm_probe
                                        sum_example parallel_tests planted_trainer rpc_tests remote_example rankwise_library)

# `make fuzz` builds these with Clang. This only tells clang-tidy how to read them.
file(GLOB fuzz_sources CONFIGURE_DEPENDS fuzz/*_fuzz.cpp)
add_library(fuzz_targets OBJECT EXCLUDE_FROM_ALL ${fuzz_sources})
set_target_properties(fuzz_targets PROPERTIES UNITY_BUILD OFF)
target_link_libraries(fuzz_targets PRIVATE rankwise_tensor_checkpoint rankwise_failure_logs)
