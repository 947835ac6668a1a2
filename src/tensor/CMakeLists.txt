rankwise_folder(tensor rankwise_base)
rankwise_folder(tensor/aten rankwise_tensor rankwise_torch)
rankwise_folder(tensor/io rankwise_tensor rankwise_zip)
rankwise_folder(tensor/compare rankwise_tensor hwy::hwy)
rankwise_folder(tensor/sketch rankwise_tensor_compare)
rankwise_folder(tensor/diagnose rankwise_tensor_compare rankwise_report)
rankwise_folder(tensor/checkpoint rankwise_tensor_diagnose rankwise_tensor_io rankwise_process)

set_source_files_properties(compare/axis_mask.cpp PROPERTIES COMPILE_OPTIONS -O3)
# Highway includes the three kernels again for each instruction set. In a batch, the other two would make every program
# load libzip.
set_source_files_properties(compare/distance_kernel.cpp sketch/checksum.cpp sketch/sketch_kernel.cpp io/npy.cpp
                            io/zip_archive.cpp
                            PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# A fused multiply-add would round the tolerance differently from PyTorch.
set_source_files_properties(compare/close_kernel.cpp compare/close_kernel_scalar.cpp
                            PROPERTIES COMPILE_OPTIONS "-O3;-ffp-contract=off")
