rankwise_folder(failure/blame rankwise_report)
rankwise_folder(failure/collectives rankwise_failure_blame rankwise_tensor hwy::hwy rankwise_xxhash)
rankwise_folder(failure/collectives/watch rankwise_failure_collectives rankwise_tensor_aten)
rankwise_folder(failure/evidence rankwise_failure_collectives rankwise_process rankwise_dw ${CMAKE_DL_LIBS})
rankwise_folder(failure/logs/input rankwise_base fmt::fmt re2::re2 pugixml::pugixml ZLIB::ZLIB)
rankwise_folder(failure/logs/dialects)
rankwise_folder(failure/logs rankwise_failure_logs_input rankwise_failure_logs_dialects rankwise_failure_blame)
# glibc has iconv, but a conda environment's iconv.h hides glibc's and needs its own library.
find_library(ICONV_LIBRARY iconv)
if(ICONV_LIBRARY)
  target_link_libraries(rankwise_failure_logs_input PRIVATE "${ICONV_LIBRARY}")
endif()
rankwise_folder(failure/run rankwise_failure_evidence)
rankwise_folder(failure/links/trials rankwise_failure_collectives)
rankwise_folder(failure/links/probe rankwise_failure_links_trials rankwise_failure_blame rankwise_tensor_aten)
rankwise_folder(failure/links rankwise_failure_links_trials rankwise_failure_run)

set_source_files_properties(collectives/signed_sums.cpp PROPERTIES COMPILE_OPTIONS -O3)

# The command carries this library inside itself, and preloads it into programs of any language.
add_library(crash_handler MODULE evidence/preload/crash_handler.cpp)
target_include_directories(crash_handler PRIVATE ..)
target_compile_options(crash_handler PRIVATE -fno-exceptions -fno-sanitize=all)
target_link_options(crash_handler PRIVATE -fno-sanitize=all -s LINKER:-z,now LINKER:--as-needed)
add_dependencies(rankwise_failure_evidence crash_handler)
set_source_files_properties(evidence/crash_watch.cpp PROPERTIES
                            COMPILE_DEFINITIONS RANKWISE_CRASH_HANDLER="${PROJECT_BINARY_DIR}/libcrash_handler.so"
                            OBJECT_DEPENDS "${PROJECT_BINARY_DIR}/libcrash_handler.so")

# The command loads this only to read logs, which spares its other uses the start-up of RE2.
add_library(_triage MODULE logs/module/entry.cpp)
target_link_libraries(_triage PRIVATE rankwise_failure_logs)
target_link_options(_triage PRIVATE LINKER:--as-needed)
set_target_properties(_triage PROPERTIES PREFIX "")
rankwise_folder_headers(_triage PRIVATE failure/logs/module)
rankwise_folder_headers(rankwise_failure_run PRIVATE failure/logs/module)
