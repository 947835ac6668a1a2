# Defines rankwise_torch from the torch that Python imports. find_package(Torch) would fail on a CUDA build of
# PyTorch wherever no CUDA toolkit is installed.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import sys, torch; print(torch.__path__[0], sys.prefix, int(torch.compiled_with_cxx11_abi()), sep=';')"
  OUTPUT_VARIABLE torch_facts OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE torch_status)
if(NOT torch_status EQUAL 0)
  message(FATAL_ERROR "${Python_EXECUTABLE} cannot import torch. Install PyTorch first, then build Rankwise "
                      "against it with pip's --no-build-isolation.")
endif()
list(GET torch_facts 0 torch_root)
list(GET torch_facts 1 torch_prefix)
list(GET torch_facts 2 torch_abi)
if(NOT torch_abi)
  message(FATAL_ERROR "This PyTorch uses the old libstdc++ ABI. Rankwise needs PyTorch 2.7 or later.")
endif()

find_path(TORCH_INCLUDE ATen/ATen.h HINTS "${torch_root}/include" "${torch_prefix}/include" NO_DEFAULT_PATH REQUIRED)
add_library(rankwise_torch INTERFACE)
target_include_directories(rankwise_torch SYSTEM INTERFACE "${TORCH_INCLUDE}" "${TORCH_INCLUDE}/torch/csrc/api/include")
foreach(library c10 torch_cpu torch_python)
  find_library(TORCH_${library} ${library} HINTS "${torch_root}/lib" NO_DEFAULT_PATH REQUIRED)
endforeach()
target_link_libraries(rankwise_torch INTERFACE "${TORCH_c10}" "${TORCH_torch_cpu}")

# Only the Python modules link this one, so that a C++ program needs no interpreter.
add_library(rankwise_torch_python INTERFACE)
target_link_libraries(rankwise_torch_python INTERFACE rankwise_torch "${TORCH_torch_python}")
