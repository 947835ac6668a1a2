#include "failure/evidence/frames.hpp"

#include <gmock/gmock.h>

namespace rankwise::failure {
namespace {

using ::testing::ElementsAre;

TEST(Frames, AreNamedWithoutParametersAndWithoutTheInterpretersLoop) {
  EXPECT_THAT(
      describe_frames({{"", "libc.so.6"},
                       {"read@@GLIBC_2.2.5", "libc.so.6"},
                       {"_ZN4c10d12_GLOBAL__N_13runIiEEvT_", "libtorch.so"},
                       {"_ZNK4c10d4Work4waitEl", "libtorch.so", "Work.cpp:7"},
                       {"_PyEval_EvalFrameDefault", "python3.13"},
                       {"PyObject_Call", "python3.13"},
                       {"_start", "python3.13"}}),
      ElementsAre("read (libc.so.6)", "c10d::run (libtorch.so)", "c10d::Work::wait (libtorch.so) at Work.cpp:7"));
}

TEST(Frames, OfAHandlerThatRaisedTheSignalAgainAreDroppedAndThoseOfAbortKept) {
  const auto below = [](const char* caller) {
    return describe_frames(below_signal_handlers({{"syscall", "libc.so.6", "", true},
                                                  {"", "handler"},
                                                  {"", "libc.so.6", "", true},
                                                  {"", "libc.so.6", "", true},
                                                  {"raise", "libc.so.6"},
                                                  {caller, "a"},
                                                  {"", "libc.so.6", "", true},
                                                  {"work", "a", "", true}}));
  };
  EXPECT_THAT(below("dump_and_raise"), ElementsAre("work (a)"));
  EXPECT_THAT(below("abort"), ElementsAre("raise (libc.so.6)", "abort (a)", "work (a)"));
}

}  // namespace
}  // namespace rankwise::failure
