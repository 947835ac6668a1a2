rankwise_folder(runtime/backend/shm rankwise_tensor rankwise_failure_blame rankwise_xxhash hwy::hwy)
# A fused multiply-add would make PREMUL_SUM depend on the processor.
set_source_files_properties(backend/shm/reduce.cpp backend/shm/sum_kernel.cpp
                            PROPERTIES COMPILE_OPTIONS "-O3;-ffp-contract=off")

rankwise_folder(runtime/backend rankwise_runtime_backend_shm rankwise_tensor_aten rankwise_public_headers)
file(STRINGS "${TORCH_INCLUDE}/torch/csrc/distributed/c10d/Backend.hpp" gathers_into_tensor REGEX "> gather_into_tensor\\(")
if(gathers_into_tensor)
  target_compile_definitions(rankwise_runtime_backend PUBLIC RANKWISE_C10D_GATHERS_INTO_TENSOR)
endif()

# A target of its own, so that the Python module needs no MPI.
rankwise_folder(runtime/backend/join rankwise_runtime_backend rankwise_process rankwise_torch_accelerators)
add_library(rankwise::comm ALIAS rankwise_runtime_backend_join)
if(MPI_CXX_FOUND)
  target_link_libraries(rankwise_runtime_backend_join PRIVATE MPI::MPI_CXX)
  set_property(SOURCE backend/join/mpi.cpp PROPERTY COMPILE_DEFINITIONS RANKWISE_WITH_MPI)
endif()

rankwise_folder(runtime/mesh rankwise_runtime_backend_join rankwise_check_record)
rankwise_folder(runtime/wrapper rankwise_runtime_mesh)
rankwise_folder(runtime/data_parallel rankwise_runtime_wrapper)
rankwise_folder(runtime/tensor_parallel rankwise_runtime_wrapper)
rankwise_folder(runtime/pipeline/schedule fmt::fmt rankwise_public_headers)
rankwise_folder(runtime/pipeline rankwise_runtime_data_parallel rankwise_runtime_pipeline_schedule)
rankwise_folder(runtime/trainer rankwise_runtime_pipeline rankwise_runtime_tensor_parallel rankwise_tensor_io)
add_library(rankwise::parallel ALIAS rankwise_runtime_trainer)

rankwise_folder(runtime/rpc rankwise_runtime_backend_join)
add_library(rankwise::rpc ALIAS rankwise_runtime_rpc)
