pybind11_add_module(comm_probe NO_EXTRAS EXCLUDE_FROM_ALL probe.cpp)
target_compile_options(comm_probe PRIVATE -O0)
target_link_libraries(comm_probe PRIVATE rankwise::comm rankwise_torch_python)
