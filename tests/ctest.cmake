# Registers the C++ test programs with CTest. The top CMakeLists.txt includes this file after it has added tests/, which
# therefore has no test file of its own. That keeps CTest from descending to planted_tests, which fail on purpose.
enable_testing()

# Further arguments are the command. Only sanitized builds read `asan_options`.
function(rankwise_add_test name label asan_options)
  add_test(NAME ${name} COMMAND ${ARGN} WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}")
  set_tests_properties(${name} PROPERTIES LABELS ${label} ENVIRONMENT "ASAN_OPTIONS=${asan_options}")
endfunction()

# Some tests plant a crash, which must reach Rankwise's own handler.
set(own_handler handle_segv=0:use_sigaltstack=0)
set(sandbox_suites *Sandbox*.*:*Tracer*.*)
rankwise_add_test(rankwise_tests quick ${own_handler} rankwise_tests --gtest_filter=-${sandbox_suites})
rankwise_add_test(sandbox_tests sandbox ${own_handler} rankwise_tests --gtest_filter=${sandbox_suites})
rankwise_add_test(shm_thread_tests threads "" shm_thread_tests)
# LibTorch never frees its registries, so leaks are looked for only in the programs above.
foreach(program rankwise_torch_tests parallel_tests rpc_tests)
  rankwise_add_test(${program} torch detect_leaks=0:allocator_may_return_null=1 ${program})
endforeach()
