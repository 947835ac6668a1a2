# Sources are compiled in batches, because most of their time goes to headers.
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 12)
# In a batch, GCC takes a source file for a header, and so objects to members of that file's own types.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)

# Defines the library of one folder below src/: rankwise_tensor_io for tensor/io. Further arguments are what it links.
function(rankwise_folder folder)
  string(REPLACE "/" "_" target "rankwise_${folder}")
  file(GLOB sources CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/src/${folder}/*.cpp")
  add_library(${target} STATIC EXCLUDE_FROM_ALL ${sources})
  target_include_directories(${target} PUBLIC "${PROJECT_SOURCE_DIR}/src")
  target_link_libraries(${target} PUBLIC ${ARGN})
endfunction()

# Linked by the folders that implement include/rankwise.
add_library(rankwise_public_headers INTERFACE)
target_include_directories(rankwise_public_headers INTERFACE "${PROJECT_SOURCE_DIR}/include")
target_compile_features(rankwise_public_headers INTERFACE cxx_std_20)
