# Set up as a user's tests are. Most of them fail on purpose, so only ctest in this folder finds them.
enable_testing()
include(GoogleTest)
add_executable(planted_tests EXCLUDE_FROM_ALL planted.cpp)
target_link_libraries(planted_tests PRIVATE rankwise::gtest GTest::gtest_main)
gtest_discover_tests(planted_tests DISCOVERY_TIMEOUT 60)
