# The C++ runtime: collectives in shared memory, the backend on them, and joining a job.
option(RANKWISE_MPI "Let C++ programs span hosts with MPI, if it is found" ON)

rankwise_layer(shm rankwise_tensor rankwise_xxhash hwy::hwy Threads::Threads)
# A fused multiply-add would make PREMUL_SUM depend on the processor.
set_source_files_properties(src/shm/reduce.cpp src/shm/sum_kernel.cpp
                            PROPERTIES COMPILE_OPTIONS "-O3;-ffp-contract=off")

# In a batch, GCC takes a source file for a header, and so objects to members of that file's own types.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)

rankwise_layer(comm rankwise_shm rankwise_aten)
target_include_directories(rankwise_comm PUBLIC include)
target_compile_features(rankwise_comm PUBLIC cxx_std_20)
file(STRINGS "${TORCH_INCLUDE}/torch/csrc/distributed/c10d/Backend.hpp" gathers_into_tensor REGEX "> gather_into_tensor\\(")
if(gathers_into_tensor)
  target_compile_definitions(rankwise_comm PUBLIC RANKWISE_C10D_GATHERS_INTO_TENSOR)
endif()

# Apart from comm, so that the Python module needs no MPI.
rankwise_layer(join rankwise_comm rankwise_launch)
set_target_properties(rankwise_join PROPERTIES EXCLUDE_FROM_ALL ON)
add_library(rankwise::comm ALIAS rankwise_join)
if(RANKWISE_MPI)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI QUIET COMPONENTS CXX)
endif()
if(MPI_CXX_FOUND)
  target_link_libraries(rankwise_join PRIVATE MPI::MPI_CXX)
  set_property(SOURCE src/join/mpi.cpp PROPERTY COMPILE_DEFINITIONS RANKWISE_WITH_MPI)
endif()

rankwise_layer(schedule fmt::fmt)
target_include_directories(rankwise_schedule PUBLIC include)

rankwise_layer(parallel rankwise_join rankwise_record rankwise_schedule)
set_target_properties(rankwise_parallel PROPERTIES EXCLUDE_FROM_ALL ON)
add_library(rankwise::parallel ALIAS rankwise_parallel)

rankwise_layer(rpc rankwise_join)
set_target_properties(rankwise_rpc PROPERTIES EXCLUDE_FROM_ALL ON)
add_library(rankwise::rpc ALIAS rankwise_rpc)
