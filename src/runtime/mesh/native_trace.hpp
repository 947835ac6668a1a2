#pragma once

#include "check/record/recorder.hpp"

// The recorder of a C++ rank.
namespace rankwise::runtime {

/// Null unless `rankwise check` or `rankwise record` has started this process.
check::Recorder* native_trace();

/// Exits without the program's clean-up, which would save a half-trained model or wait for peers that are gone.
[[noreturn]] void exit_without_cleanup(int status);

}  // namespace rankwise::runtime
