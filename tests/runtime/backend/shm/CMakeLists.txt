# The core again, under ThreadSanitizer, with ranks as threads.
get_target_property(core rankwise_shm SOURCES)
file(GLOB tests CONFIGURE_DEPENDS threads/*_test.cpp)
add_executable(shm_thread_tests EXCLUDE_FROM_ALL ${tests} ${core})
target_include_directories(shm_thread_tests PRIVATE ..)
if(NOT RANKWISE_SANITIZE) # A program cannot have both.
  target_compile_options(shm_thread_tests PRIVATE -fsanitize=thread -O1 -g1)
  target_link_options(shm_thread_tests PRIVATE -fsanitize=thread)
endif()
target_compile_definitions(shm_thread_tests PRIVATE HWY_COMPILE_ONLY_STATIC)
target_link_libraries(shm_thread_tests PRIVATE rankwise_tensor rankwise_xxhash hwy::hwy GTest::gmock GTest::gtest_main)
set_target_properties(shm_thread_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
