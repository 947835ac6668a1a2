set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")

# A folder links only its own subfolders and the folders before it.
foreach(folder base process report tensor failure operators check testing runtime cli bindings)
  add_subdirectory(${folder})
  rankwise_check_order()
endforeach()

rankwise_folder_headers(rankwise PRIVATE cli)
rankwise_check_standalone(rankwise)

# What `rankwise check` needs for a Python program.
add_custom_target(checker DEPENDS rankwise _launcher _operators _recorder _watcher)

# Code that runs once for each job compiles in 60% of the time at -Og, and code that waits for the kernel or for Python
# in 80% at -O1. Code that loops over tensor elements or trace events, or parses logs, must stay out of these lists.
if(CMAKE_BUILD_TYPE STREQUAL "Release" AND NOT RANKWISE_SANITIZE)
  set_property(TARGET rankwise rankwise_check_driver rankwise_failure_links rankwise_failure_run rankwise_operators
                      _launcher _suite
               APPEND PROPERTY COMPILE_OPTIONS -Og)
  set_property(TARGET rankwise_failure_evidence rankwise_process rankwise_process_sandbox rankwise_report _recorder _watcher
                      rankwise_check_replay rankwise_check_rules _operators rankwise_operators_judge
               APPEND PROPERTY COMPILE_OPTIONS -O1)
endif()
