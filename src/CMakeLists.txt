set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")

# Each uses only those before it.
foreach(folder base process report tensor failure check testing runtime cli bindings)
  add_subdirectory(${folder})
endforeach()
