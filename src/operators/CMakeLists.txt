rankwise_folder(operators rankwise_failure_run)
rankwise_folder(operators/judge rankwise_operators rankwise_tensor_aten rankwise_tensor_diagnose rankwise_tensor_io)

set_source_files_properties(judge/elements.cpp PROPERTIES COMPILE_OPTIONS "-O3;-fopenmp-simd;-fno-trapping-math")
