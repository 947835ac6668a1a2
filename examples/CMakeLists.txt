# The examples spend their time in LibTorch, so optimising them would only slow the build.
add_compile_options(-O0)

add_executable(sum_example EXCLUDE_FROM_ALL sum.cpp)
target_link_libraries(sum_example PRIVATE rankwise::comm)
set_target_properties(sum_example PROPERTIES OUTPUT_NAME sum)

add_executable(remote_example EXCLUDE_FROM_ALL remote.cpp)
target_link_libraries(remote_example PRIVATE rankwise::rpc)
set_target_properties(remote_example PROPERTIES OUTPUT_NAME remote)

add_executable(gpt2 gpt2/main.cpp gpt2/flags.cpp gpt2/pretrained.cpp)
target_compile_definitions(gpt2 PRIVATE RANKWISE_PYTHON="${Python_EXECUTABLE}"
                                        RANKWISE_TEXT="${PROJECT_SOURCE_DIR}/LICENSE")
target_link_libraries(gpt2 PRIVATE rankwise::parallel CLI11::CLI11 re2::re2)
