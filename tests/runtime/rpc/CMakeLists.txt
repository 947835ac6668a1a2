add_library(toy_device OBJECT EXCLUDE_FROM_ALL ../device/toy_device.cpp)
target_compile_options(toy_device PRIVATE -O0)
target_include_directories(toy_device PUBLIC ..)
target_link_libraries(toy_device PUBLIC rankwise_torch)

# The other tests on that device are here too, so that they are compiled in one batch.
add_executable(rpc_tests EXCLUDE_FROM_ALL ${rpc_test_sources})
target_compile_options(rpc_tests PRIVATE -O0)
target_link_libraries(rpc_tests PRIVATE rankwise::rpc rankwise::testing rankwise::gtest toy_device GTest::gmock
                                        GTest::gtest_main)
set_target_properties(rpc_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
