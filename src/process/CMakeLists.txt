rankwise_folder(process/sandbox rankwise_base)
rankwise_folder(process rankwise_process_sandbox)

set_property(SOURCE package_file.cpp PROPERTY COMPILE_DEFINITIONS
             RANKWISE_SOURCE_PACKAGE="${PROJECT_SOURCE_DIR}/python/rankwise"
             RANKWISE_PYTHON_NAME="python${Python_VERSION_MAJOR}.${Python_VERSION_MINOR}")
