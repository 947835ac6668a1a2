pybind11_add_module(comm_probe NO_EXTRAS EXCLUDE_FROM_ALL probe.cpp)
target_compile_options(comm_probe PRIVATE -O0)
target_link_libraries(comm_probe PRIVATE rankwise::comm rankwise_torch_python)

add_executable(sum_example EXCLUDE_FROM_ALL "${PROJECT_SOURCE_DIR}/examples/sum.cpp")
target_compile_options(sum_example PRIVATE -O0)
target_link_libraries(sum_example PRIVATE rankwise::comm)
set_target_properties(sum_example PROPERTIES OUTPUT_NAME sum RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/examples")
