# Two things are installed: a wheel's binaries, as the component `wheel`, and by default the C++ package.
string(HEX "${PROJECT_SOURCE_DIR}" source_in_hex)
configure_file(cmake/_built.py.in _built.py @ONLY)

set(modules _launcher _suite _triage)
set(torch_modules _comm _comparer _links _operators _recorder _watcher)
set(own_package lib/rankwise/python/rankwise)

# Unpacked libraries are installed in the Python package. The command looks for them wherever it looks for the package.
rankwise_linked_files(linked rankwise ${modules} ${torch_modules})
rankwise_take_unpacked(linked bundled)
if(bundled)
  set(python "python${Python_VERSION_MAJOR}.${Python_VERSION_MINOR}")
  set(packages ${own_package} lib/${python}/site-packages/rankwise lib64/${python}/site-packages/rankwise
               lib/${python}/dist-packages/rankwise rankwise)
  list(TRANSFORM packages REPLACE ".+" "$ORIGIN/../\\0/_libraries")
  set_property(TARGET rankwise APPEND PROPERTY INSTALL_RPATH ${packages})
  set_property(TARGET ${modules} APPEND PROPERTY INSTALL_RPATH "$ORIGIN/_libraries")
  set_property(TARGET ${torch_modules} APPEND PROPERTY INSTALL_RPATH "$ORIGIN/../_libraries")
endif()

# Further arguments are those of install().
function(rankwise_install_modules package)
  install(FILES "${PROJECT_BINARY_DIR}/_built.py" DESTINATION "${package}" ${ARGN})
  install(TARGETS ${modules} DESTINATION "${package}" ${ARGN})
  install(TARGETS ${torch_modules} DESTINATION "${package}/_linked" ${ARGN})
  rankwise_install_unpacked("${bundled}" DESTINATION "${package}/_libraries" ${ARGN})
endfunction()

if(SKBUILD)
  set(wheel COMPONENT wheel EXCLUDE_FROM_ALL)
  install(TARGETS rankwise DESTINATION "${SKBUILD_SCRIPTS_DIR}" ${wheel})
  if(SKBUILD_STATE STREQUAL "editable")
    install(FILES cmake/rankwise_editable.pth DESTINATION . ${wheel})
    list(APPEND wheel OPTIONAL) # `make demo` builds only some of the modules.
  endif()
  rankwise_install_modules(rankwise ${wheel})
  if(NOT RANKWISE_DEVELOP)
    return()
  endif()
endif()

install(TARGETS rankwise DESTINATION bin)
install(DIRECTORY python/rankwise DESTINATION lib/rankwise/python PATTERN __pycache__ EXCLUDE)
rankwise_install_modules(${own_package})
install(DIRECTORY include/rankwise DESTINATION include)

# One archive holds the public targets and all that they link, so that the folders are no part of the interface.
add_library(rankwise_public_targets INTERFACE)
target_link_libraries(rankwise_public_targets INTERFACE rankwise::comm rankwise::parallel rankwise::rpc rankwise::testing)
if(TARGET rankwise::gtest)
  # rankwise::gtest has an archive of its own, since only tests link GoogleTest.
  get_target_property(gtest_target rankwise::gtest ALIASED_TARGET)
  set_target_properties(${gtest_target} PROPERTIES EXCLUDE_FROM_ALL OFF OUTPUT_NAME rankwise_gtest)
  install(TARGETS ${gtest_target} DESTINATION lib)
  get_target_property(gtest_links ${gtest_target} LINK_LIBRARIES)
  list(REMOVE_ITEM gtest_links GTest::gtest)
  target_link_libraries(rankwise_public_targets INTERFACE ${gtest_links})
endif()
add_library(rankwise_library STATIC)
set_target_properties(rankwise_library PROPERTIES OUTPUT_NAME rankwise LINKER_LANGUAGE CXX)
rankwise_link_closure(closure rankwise_public_targets)
get_property(folder_targets GLOBAL PROPERTY RANKWISE_FOLDER_TARGETS)
foreach(target IN LISTS folder_targets)
  if(target IN_LIST closure)
    target_sources(rankwise_library PRIVATE $<TARGET_OBJECTS:${target}>)
  endif()
endforeach()
install(TARGETS rankwise_library DESTINATION lib)

# The archive must meet the very libraries that it was compiled for, so the package names their files.
rankwise_linked_files(linked rankwise_public_targets)
rankwise_take_unpacked(linked unpacked)
list(TRANSFORM unpacked REPLACE ".*/" "")
# conda-forge's LibTorch is a link, and a library that is loaded through one looks for its dependencies beside the link.
foreach(file IN ITEMS "${TORCH_c10}" "${TORCH_torch_cpu}")
  list(REMOVE_ITEM linked "${file}")
  file(REAL_PATH "${file}" file)
  list(PREPEND linked "${file}")
endforeach()
execute_process(COMMAND "${CMAKE_CXX_COMPILER}" -print-file-name=libstdc++.so OUTPUT_VARIABLE standard_library
                OUTPUT_STRIP_TRAILING_WHITESPACE)
file(REAL_PATH "${standard_library}" standard_library)
find_file(TORCH_VERSION_HEADER version.h PATHS "${TORCH_INCLUDE}/torch" PATH_SUFFIXES headeronly csrc/api/include/torch
          NO_DEFAULT_PATH REQUIRED)
configure_file(cmake/rankwiseConfig.cmake.in rankwiseConfig.cmake @ONLY)

include(CMakePackageConfigHelpers)
write_basic_package_version_file(rankwiseConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES "${PROJECT_BINARY_DIR}/rankwiseConfig.cmake" "${PROJECT_BINARY_DIR}/rankwiseConfigVersion.cmake"
        DESTINATION lib/cmake/rankwise)
