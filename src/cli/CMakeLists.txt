file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(rankwise ${sources})
target_link_libraries(rankwise PRIVATE rankwise_check_driver rankwise_failure_links CLI11::CLI11)
target_compile_definitions(rankwise PRIVATE RANKWISE_VERSION="${PROJECT_VERSION}"
                                            RANKWISE_BUILD_PYTHON="${Python_EXECUTABLE}"
                                            RANKWISE_PYTHON_NAME="python${Python_VERSION_MAJOR}.${Python_VERSION_MINOR}")
