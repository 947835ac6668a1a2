# Defines rankwise_torch from the torch that Python imports. find_package(Torch) would fail on a CUDA build of
# PyTorch wherever no CUDA toolkit is installed.
# The query loads no plugins, because the plugin of an earlier Rankwise may be an editable install whose source is gone.
set(torch_query "import os, sys
os.environ['TORCH_DEVICE_BACKEND_AUTOLOAD'] = '0'
import torch
print(torch.__path__[0], sys.prefix, int(torch.compiled_with_cxx11_abi()), torch.__version__, sep=';')")
execute_process(COMMAND "${Python_EXECUTABLE}" -c "${torch_query}" WORKING_DIRECTORY "${PROJECT_BINARY_DIR}"
                OUTPUT_VARIABLE torch_answer OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET RESULT_VARIABLE torch_status)
# pip hides the user's packages from a build by means of environment variables, which -E ignores.
if(NOT torch_status EQUAL 0)
  execute_process(COMMAND "${Python_EXECUTABLE}" -E -c "${torch_query}" WORKING_DIRECTORY "${PROJECT_BINARY_DIR}"
                  OUTPUT_VARIABLE torch_answer OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE torch_status)
endif()
if(NOT torch_status EQUAL 0)
  message(FATAL_ERROR "${Python_EXECUTABLE} cannot import torch. Install PyTorch first: Rankwise is built for the one "
                      "that you use. With an installer other than pip, also pass --no-build-isolation.")
endif()
list(POP_FRONT torch_answer torch_root torch_prefix torch_abi TORCH_VERSION)
if(TORCH_VERSION VERSION_LESS 2.9 OR NOT torch_abi)
  message(FATAL_ERROR "Rankwise needs PyTorch 2.9 or later with the C++11 ABI, and found ${TORCH_VERSION}.")
endif()
# Installers keep the old times of PyTorch's headers, so Ninja would compile nothing again.
if(DEFINED CACHE{TORCH_CONFIGURED} AND NOT TORCH_CONFIGURED STREQUAL TORCH_VERSION)
  message(FATAL_ERROR "${PROJECT_BINARY_DIR} was built for PyTorch ${TORCH_CONFIGURED}, and ${TORCH_VERSION} is now "
                      "installed. Remove that folder, as `make clean` does.")
endif()
set(TORCH_CONFIGURED "${TORCH_VERSION}" CACHE INTERNAL "")

find_path(TORCH_INCLUDE ATen/ATen.h HINTS "${torch_root}/include" "${torch_prefix}/include" NO_DEFAULT_PATH REQUIRED)
set(TORCH_INCLUDES "${TORCH_INCLUDE}" "${TORCH_INCLUDE}/torch/csrc/api/include")

# Gives `target` the headers in `includes`/`library` ahead of any others of that name, and nothing else from `includes`.
function(rankwise_prefer_headers target scope includes library)
  set(folder "${PROJECT_BINARY_DIR}/preferred_${library}")
  file(MAKE_DIRECTORY "${folder}")
  file(CREATE_LINK "${includes}/${library}" "${folder}/${library}" SYMBOLIC)
  target_include_directories(${target} SYSTEM BEFORE ${scope} "${folder}")
endfunction()

add_library(rankwise_torch INTERFACE)
# PyPI's PyTorch has headers of another fmt than the one that is linked, and they would hide those in /usr/include.
get_target_property(fmt_includes fmt::fmt INTERFACE_INCLUDE_DIRECTORIES)
list(GET fmt_includes 0 fmt_include)
if(EXISTS "${TORCH_INCLUDE}/fmt" AND NOT TORCH_INCLUDE STREQUAL fmt_include)
  rankwise_prefer_headers(rankwise_torch INTERFACE "${fmt_include}" fmt)
endif()
target_include_directories(rankwise_torch SYSTEM INTERFACE ${TORCH_INCLUDES})
foreach(library c10 torch_cpu torch_python)
  find_library(TORCH_${library} ${library} HINTS "${torch_root}/lib" NO_DEFAULT_PATH REQUIRED)
endforeach()
target_link_libraries(rankwise_torch INTERFACE "${TORCH_c10}" "${TORCH_torch_cpu}")

# A C++ program has an accelerator only if its library is loaded, although the program uses no symbol of it.
add_library(rankwise_torch_accelerators INTERFACE)
foreach(library torch_cuda torch_hip torch_xpu)
  find_library(TORCH_${library} ${library} HINTS "${torch_root}/lib" NO_DEFAULT_PATH)
  if(TORCH_${library})
    file(REAL_PATH "${TORCH_${library}}" file)
    target_link_libraries(rankwise_torch_accelerators INTERFACE "-Wl,--push-state,--no-as-needed,${file},--pop-state")
  endif()
endforeach()

# Only the Python modules link libtorch_python, so that a C++ program needs no interpreter.
add_library(rankwise_torch_python INTERFACE)
target_link_libraries(rankwise_torch_python INTERFACE rankwise_torch "${TORCH_torch_python}")

function(rankwise_torch_module name source)
  pybind11_add_module(${name} NO_EXTRAS ${source})
  # PyTorch's classes, such as a Backend, are known only to a module with the same pybind11.
  if(EXISTS "${TORCH_INCLUDE}/pybind11")
    rankwise_prefer_headers(${name} PRIVATE "${TORCH_INCLUDE}" pybind11)
  endif()
  target_link_libraries(${name} PRIVATE ${ARGN} rankwise_torch_python)
endfunction()
