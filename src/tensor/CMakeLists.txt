rankwise_folder(tensor rankwise_base)
rankwise_folder(tensor/aten rankwise_tensor rankwise_torch)
rankwise_folder(tensor/io rankwise_tensor rankwise_zip)
rankwise_folder(tensor/compare rankwise_tensor hwy::hwy)
rankwise_folder(tensor/diagnose rankwise_tensor_compare rankwise_report)
rankwise_folder(tensor/checkpoint rankwise_tensor_diagnose rankwise_tensor_io rankwise_process)

set_source_files_properties(compare/spread.cpp PROPERTIES COMPILE_OPTIONS -O3)
# Highway includes the first again for each instruction set. The others would make every program load libzip.
set_source_files_properties(compare/kernel.cpp io/npy.cpp io/zip_archive.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# A fused multiply-add would round the tolerance otherwise than PyTorch does.
set_source_files_properties(compare/close_kernel.cpp compare/close_scalar.cpp
                            PROPERTIES COMPILE_OPTIONS "-O3;-ffp-contract=off")
