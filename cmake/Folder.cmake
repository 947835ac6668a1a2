# One library for each folder of src/, and the checks that keep the folders in order.

# A folder's sources are compiled as one unit, because most of their time goes to headers.
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
# In such a unit, GCC takes a source file for a header, and so objects to members of that file's own types.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)

# Lets `target` include the files of one folder below src/, without those of its subfolders. src/ itself is on no
# include path. Each file gets a forwarding header, which unlike a link keeps the real path in compiler messages.
# Sources get one too, because Highway includes them.
function(rankwise_folder_headers target scope folder)
  string(REPLACE "/" "." root "${folder}")
  set(root "${PROJECT_BINARY_DIR}/headers/${root}")
  file(GLOB files CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/src/${folder}/*.[ch]pp")
  foreach(file IN LISTS files)
    cmake_path(GET file FILENAME name)
    file(CONFIGURE OUTPUT "${root}/${folder}/${name}" CONTENT [[#include "@file@"  // NOLINT
]] @ONLY)
  endforeach()
  target_include_directories(${target} ${scope} "${root}")
endfunction()

# Defines the library of one folder below src/: rankwise_tensor_io for tensor/io. Further arguments are what it links.
# A folder can include only its own headers and those of the folders that it links, directly or not.
function(rankwise_folder folder)
  string(REPLACE "/" "_" target "rankwise_${folder}")
  file(GLOB sources CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/src/${folder}/*.cpp")
  add_library(${target} STATIC EXCLUDE_FROM_ALL ${sources})
  rankwise_folder_headers(${target} PUBLIC ${folder})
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

# Fails if a folder links itself through others, or links a folder that is not defined yet.
function(rankwise_check_order)
  get_property(targets GLOBAL PROPERTY RANKWISE_FOLDER_TARGETS)
  set(cyclic "")
  foreach(target IN LISTS targets)
    rankwise_link_closure(closure ${target})
    if(target IN_LIST closure)
      list(APPEND cyclic ${target})
    endif()
    foreach(item IN LISTS closure)
      if(item MATCHES "^rankwise[_:]" AND NOT TARGET ${item})
        message(FATAL_ERROR "${target} links ${item}, which is in no earlier folder of src/CMakeLists.txt.")
      endif()
    endforeach()
  endforeach()
  if(cyclic)
    list(JOIN cyclic ", " cyclic)
    message(FATAL_ERROR "These targets link each other in a cycle: ${cyclic}. Move what they share to a lower folder.")
  endif()
endfunction()

# Fails if `target` links LibTorch or Python, directly or not.
function(rankwise_check_standalone target)
  rankwise_link_closure(closure ${target})
  list(FILTER closure INCLUDE REGEX "^(rankwise_torch|Python::|pybind11::)|/lib(c10|torch|python)[^/]*$")
  if(closure)
    list(GET closure 0 library)
    message(FATAL_ERROR "${target} must link neither LibTorch nor Python, but links ${library}.")
  endif()
endfunction()

# Linked by the folders that implement include/rankwise.
add_library(rankwise_public_headers INTERFACE)
target_include_directories(rankwise_public_headers INTERFACE "${PROJECT_SOURCE_DIR}/include")
target_compile_features(rankwise_public_headers INTERFACE cxx_std_20)
