# One library for each folder of src/, and queries of what the libraries link.

# A folder's sources are compiled as one unit, because most of their time goes to headers.
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
# In such a unit, GCC takes a source file for a header, and so objects to members of that file's own types.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)

# Defines the library of one folder below src/: rankwise_tensor_io for tensor/io. Further arguments are what it links.
function(rankwise_folder folder)
  string(REPLACE "/" "_" target "rankwise_${folder}")
  file(GLOB sources CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/src/${folder}/*.cpp")
  add_library(${target} STATIC EXCLUDE_FROM_ALL ${sources})
  target_include_directories(${target} PUBLIC "${PROJECT_SOURCE_DIR}/src")
  target_link_libraries(${target} PUBLIC ${ARGN})
  set_property(GLOBAL APPEND PROPERTY RANKWISE_FOLDER_TARGETS ${target})
endfunction()

# Sets `result` to the targets and libraries that the further arguments link, directly or not. Aliases are resolved.
function(rankwise_link_closure result)
  set(closure "")
  set(pending ${ARGN})
  while(pending)
    list(POP_FRONT pending target)
    get_property(private TARGET ${target} PROPERTY LINK_LIBRARIES)
    get_property(public TARGET ${target} PROPERTY INTERFACE_LINK_LIBRARIES)
    foreach(item IN LISTS private public)
      if(TARGET "${item}")
        get_property(item TARGET ${item} PROPERTY NAME)
      endif()
      if(NOT item IN_LIST closure AND NOT item MATCHES "^(\\$<|::@)")
        list(APPEND closure "${item}")
        if(TARGET "${item}")
          list(APPEND pending ${item})
        endif()
      endif()
    endforeach()
  endwhile()
  set(${result} "${closure}" PARENT_SCOPE)
endfunction()

# Sets `result` to the files and flags of the outside libraries that the further arguments link.
function(rankwise_linked_files result)
  rankwise_link_closure(closure ${ARGN})
  set(files "")
  foreach(item IN LISTS closure)
    if(TARGET "${item}")
      get_target_property(type ${item} TYPE)
      get_target_property(is_imported ${item} IMPORTED)
      if(NOT is_imported OR type STREQUAL "INTERFACE_LIBRARY")
        continue()
      endif()
      get_target_property(item ${item} LOCATION)
    endif()
    list(APPEND files "${item}")
  endforeach()
  set(${result} "${files}" PARENT_SCOPE)
endfunction()

# Linked by the folders that implement include/rankwise.
add_library(rankwise_public_headers INTERFACE)
target_include_directories(rankwise_public_headers INTERFACE "${PROJECT_SOURCE_DIR}/include")
target_compile_features(rankwise_public_headers INTERFACE cxx_std_20)
