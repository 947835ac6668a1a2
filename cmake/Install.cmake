# Two things are installed: a wheel's binaries, as the component `wheel`, and by default the C++ package.
string(HEX "${PROJECT_SOURCE_DIR}" source_in_hex)
configure_file(cmake/_built.py.in _built.py @ONLY)

# Further arguments are those of install().
function(rankwise_install_modules package)
  install(FILES "${PROJECT_BINARY_DIR}/_built.py" DESTINATION "${package}" ${ARGN})
  install(TARGETS _launcher _suite _triage DESTINATION "${package}" ${ARGN})
  install(TARGETS _comm _comparer _links _recorder _watcher DESTINATION "${package}/_linked" ${ARGN})
endfunction()

if(SKBUILD)
  rankwise_install_modules(rankwise COMPONENT wheel EXCLUDE_FROM_ALL)
  install(TARGETS rankwise DESTINATION "${SKBUILD_SCRIPTS_DIR}" COMPONENT wheel EXCLUDE_FROM_ALL)
  if(SKBUILD_STATE STREQUAL "editable")
    install(FILES cmake/rankwise_editable.pth DESTINATION . COMPONENT wheel EXCLUDE_FROM_ALL)
  endif()
  if(NOT RANKWISE_DEVELOP)
    return()
  endif()
endif()

install(TARGETS rankwise DESTINATION bin)
install(DIRECTORY python/rankwise DESTINATION lib/rankwise/python PATTERN __pycache__ EXCLUDE)
rankwise_install_modules(lib/rankwise/python/rankwise)
install(DIRECTORY include/rankwise DESTINATION include)

# One archive, so that the division into layers is no part of the interface.
set(objects base process process_sandbox report tensor tensor_aten tensor_io tensor_compare tensor_diagnose failure_blame
            failure_collectives failure_evidence failure_run check_trace check_record testing_assert_close
            testing_multirank runtime_backend_shm runtime_backend runtime_backend_join runtime_pipeline_schedule
            runtime_trainer runtime_rpc)
list(TRANSFORM objects REPLACE ".+" "$<TARGET_OBJECTS:rankwise_\\0>")
add_library(rankwise_library STATIC ${objects})
set_target_properties(rankwise_library PROPERTIES OUTPUT_NAME rankwise LINKER_LANGUAGE CXX)
install(TARGETS rankwise_library DESTINATION lib)
if(TARGET rankwise_testing_multirank_gtest)
  set_target_properties(rankwise_testing_multirank_gtest PROPERTIES EXCLUDE_FROM_ALL OFF OUTPUT_NAME rankwise_gtest)
  install(TARGETS rankwise_testing_multirank_gtest DESTINATION lib)
endif()

# The archive must meet the very libraries that it was compiled for, so the package names their files.
install(DIRECTORY "${RANKWISE_LIBRARIES}/lib/" DESTINATION lib/rankwise OPTIONAL FILES_MATCHING PATTERN "*.a"
        PATTERN cmake EXCLUDE PATTERN pkgconfig EXCLUDE)
# conda-forge's are links, and a library that is loaded through one looks for its own dependencies in the wrong folder.
file(REAL_PATH "${TORCH_torch_cpu}" torch_cpu)
file(REAL_PATH "${TORCH_c10}" c10)
set(linked "${torch_cpu}" "${c10}" $<TARGET_LINKER_FILE:fmt::fmt> $<TARGET_LINKER_FILE:hwy::hwy>
           "${ZIP_LIBRARY}" ${ZLIB_LIBRARIES} ${CMAKE_DL_LIBS})
if(DW_INCLUDE AND DW_LIBRARY)
  list(APPEND linked "${DW_LIBRARY}")
endif()
if(MPI_CXX_FOUND)
  list(APPEND linked ${MPI_CXX_LIBRARIES})
endif()
execute_process(COMMAND "${CMAKE_CXX_COMPILER}" -print-file-name=libstdc++.so OUTPUT_VARIABLE standard_library
                OUTPUT_STRIP_TRAILING_WHITESPACE)
file(REAL_PATH "${standard_library}" standard_library)
find_file(TORCH_VERSION_HEADER version.h PATHS "${TORCH_INCLUDE}/torch" PATH_SUFFIXES headeronly csrc/api/include/torch
          NO_DEFAULT_PATH REQUIRED)
configure_file(cmake/rankwiseConfig.cmake.in rankwiseConfig.cmake.in @ONLY)
file(GENERATE OUTPUT rankwiseConfig.cmake INPUT "${PROJECT_BINARY_DIR}/rankwiseConfig.cmake.in")

include(CMakePackageConfigHelpers)
write_basic_package_version_file(rankwiseConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES "${PROJECT_BINARY_DIR}/rankwiseConfig.cmake" "${PROJECT_BINARY_DIR}/rankwiseConfigVersion.cmake"
        DESTINATION lib/cmake/rankwise)
