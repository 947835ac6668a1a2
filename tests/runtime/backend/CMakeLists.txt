rankwise_torch_module(comm_probe probe.cpp rankwise::comm)
set_target_properties(comm_probe PROPERTIES EXCLUDE_FROM_ALL ON)
target_compile_options(comm_probe PRIVATE -O0)
