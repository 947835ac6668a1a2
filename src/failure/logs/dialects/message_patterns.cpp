#include <array>

#include "failure/logs/dialects/dialects.hpp"

namespace rankwise::failure {
namespace {

using enum Meaning;

// A table reads best with one entry to a line, or two.
// clang-format off
constexpr auto kDialects = std::to_array<Dialect>({
    // Python, the C++ runtime, the shell and the kernel.
    {kTraceback, "most recent call"},
    {kTraceback, "\", line "},
    {kTraceback, "Error:"},
    {kTraceback, "Exception:"},
    {kCrashed, "Fatal Python error",
     R"(^Fatal Python error: (?P<signal>Segm.*|Aborted|Bus error|Illegal.*|Floating.*))"},
    {kError, "what():", R"(what\(\): +(?P<text>(?:\[(?:PG [^\]]*)?Rank (?P<member>\d+)\])?.*))"},
    {kEnded, "), PID: ", R"(^(?P<signal>SIG[A-Z]+)\(\d+\), PID: (?P<pid>\d+))"},
    {kEnded, "core dumped",
     R"((?:^|: +(?P<pid>\d+) )(?P<signal>Segmentation fault|Aborted|Bus error|Illegal instruction|Floating point)"
     R"( exception) +\(core)"},
    {kEnded, "Segmentation fault", R"((?:^|line \d+: +(?P<pid>\d+) )(?P<signal>Segmentation fault)(?:$|  ))"},
    {kEnded, "Killed", R"((?:^|line \d+: +(?P<pid>\d+) )(?P<signal>Killed)(?:$|  | python| torchrun))"},
    {kOutOfMemory, "of memory: Kill", R"((?P<text>[Oo]ut of memory: Kill(?:ed)? process (?P<pid>\d+)(?: \([^)]*\))?))"},
    {kOutOfMemory, "oom-kill:", R"((?P<text>oom-kill):.*,pid=(?P<pid>\d+))"},
    {kOutOfMemory, "OOMKilled", R"([Rr]eason\W+(?P<text>OOMKilled))"},
    {kIdentityHint, "world_size", R"((?:^|[ (,\['"]|dist_)world_size['"]? ?[=:] ?(?P<world>\d+))"},
    {kIdentityHint, "WORLD_SIZE", R"(\bWORLD_SIZE ?[=:] ?(?P<world>\d+))"},
    {kIdentityHint, " pid ",
     R"((?i)(?:^|[^l] |\[)rank[ =](?P<rank>\d+)(?:(?: of |/)(?P<world>\d+))?\b[^:]{0,60} pid (?P<pid>\d+))"},
    {kIdentityHint, " pid=",
     R"((?i)(?:^|[^l] |\[)rank[ =](?P<rank>\d+)(?:(?: of |/)(?P<world>\d+))?\b[^:]{0,60} pid=(?P<pid>\d+))"},

    // torchrun, which Accelerate uses too.
    {kStopped, "closing signal", R"(Sending process (?P<pid>\d+) closing signal)"},
    {kStopped, "via signal", R"((?:Closing|Terminating) process (?P<pid>\d+) via signal)"},
    {kStopped, "Unable to shutdown", R"(Unable to shutdown process (?P<pid>\d+))"},
    {kFirstEnded, "failed (exitcode",
     R"(failed \(exitcode: (?P<status>-?\d+)\) local_rank: (?P<local>\d+) \(pid: (?P<pid>\d+))"},
    {kSubject, "(local_rank: ", R"(^rank *: (?P<rank>\d+) \(local_rank: (?P<local>\d+)\))"},
    {kListed, "exitcode", R"(^exitcode *: (?P<status>-?\d+) \(pid: (?P<pid>\d+)\))"},
    {kFailed, "ChildFailedError:", R"(^(?:[\w.]+\.)?(?P<text>ChildFailedError):)"},
    {kRelayed, "ChildFailedError", R"(^[\w.]*ChildFailedError)"},
    {kCancelled, "death signal", R"((?P<text>Received \S+ death signal))"},
    {kCancelled, "got signal", R"(SignalException: (?P<text>Process \d+ got signal: \d+))"},

    // mp.spawn and RPC.
    {kRelayed, "ProcessRaisedException", R"(^[\w.]*ProcessRaisedException)"},
    {kRaisedBy, "with the following error", R"(Process (?P<local>\d+) terminated with the following error)"},
    {kEnded, "terminated with signal", R"(process (?P<local>\d+) terminated with signal (?P<signal>SIG\w+))"},
    {kEnded, "terminated with exit code", R"(process (?P<local>\d+) terminated with exit code (?P<status>\d+))"},
    {.meaning = kMisleading, .keyword = "RPC agent for", .pattern = R"(encountered error when .*(?:EOF|eof|pipe closed))",
     .remark = "the RPC agent's warning of an EOF is a consequence of a worker's end"},
    {kRaisedBy, "On WorkerInfo(", R"(On WorkerInfo\(id=(?P<rank>\d+), name=[^)]*\):$)"},

    // DeepSpeed, Lightning, and launchers that wait for one child.
    {kIdentity, "spawned with command", R"(process (?P<pid>\d+) spawned with command.*--local_rank=(?P<local>\d+))"},
    {kStopped, "Killing subprocess", R"(Killing subprocess (?P<pid>\d+))"},
    {kEnded, "exits with return code", R"(exits with return code = (?P<status>-?\d+))"},
    {kIdentity, "GLOBAL_RANK: ", R"(GLOBAL_RANK: (?P<rank>\d+), MEMBER: \d+/(?P<world>\d+))"},
    {kEnded, "Child process with PID",
     R"((?:\[rank: (?P<rank>\d+)\] )?Child process with PID (?P<pid>\d+) terminated with code (?P<status>-?\d+))"},
    {kEnded, "died with <Signals", R"(Command '\[.[^,]*python.*died with <Signals\.(?P<signal>SIG\w+))"},

    // Open MPI 4 and 5, MPICH, Intel MPI and PALS.
    {kSubject, "Process name:", R"(Process name: +\[\S+,(?P<label>\d+)\](?: |$))"},
    {kSubjectEnded, "Exit code:", R"(^(?:Process name: \S+ +)?Exit code: +(?P<status>\d+)$)"},
    {kSubject, "noticed that process", R"(noticed that process rank (?P<label>\d+) with PID)"},
    {kSubjectEnded, "signal ", R"((?:^|^on |exited on )signal (?P<signal>\d+) \([A-Z].*\)\.$)"},
    {kTaskEnded, "has exited due to", R"(has exited due to process rank (?P<label>\d+) with PID)"},
    {kTaskEnded, "MPI_ABORT was", R"(MPI_ABORT was invoked on rank (?P<label>\d+) in communicator MPI_COMM_WORLD)", 1},
    {kTaskEnded, "called MPI_Abort", R"(called MPI_Abort\(MPI_COMM_WORLD, (?P<status>\d+)\) - process (?P<label>\d+))"},
    {kEnded, "] Signal: ", R"(\[[\w.-]+:0*(?P<pid>\d+)\] Signal: .*\((?P<signal>\d+)\))"},
    {kFailed, "Primary job ", R"((?P<text>\d+ process(?:es)? returned)$)"},
    {kSubject, "RUNNING AT", R"(^= +(?:RANK (?P<label>\d+) )?PID (?P<pid>\d+) RUNNING AT)"},
    {kSubjectKilled, "KILLED BY SIGNAL", R"(^= +KILLED BY SIGNAL: (?P<signal>\d+))"},
    {kSubjectEnded, "EXIT STATUS: ", R"(^= +EXIT STATUS: (?P<status>\d+))"},
    {kSubjectEnded, "EXIT CODE: ", R"(^= +EXIT CODE: (?:(?P<signal>6|9|11|15)|(?P<status>\d+))$)"},
    {kTaskEnded, "died from signal", R"(rank (?P<label>\d+) died from signal (?P<signal>\d+))"},
    {kTaskEnded, "exited with code", R"(^(?:\S+: )?rank (?P<label>\d+) exited with code (?P<status>\d+)$)"},

    // Slurm.
    {kTaskEnded, "srun: error", R"(: tasks? (?P<ranks>[\d,-]+): Exited with exit code (?P<status>\d+))"},
    {kTaskEnded, "srun: error",
     R"(: tasks? (?P<ranks>[\d,-]+): (?P<signal>Segm|Abort|Bus e|Illeg|Float|Killed|Termin|Broken|Hangup|Interr))"},
    {kTaskOutOfMemory, "Out Of Memory", R"((?P<text>tasks? (?P<ranks>[\d,-]+): Out Of Memory))"},
    {kOutOfMemory, "kill event", R"((?P<text>Detected \d+ oom.kill event))"},
    {kOutOfMemory, "memory limit", R"(slurmstepd.*(?P<text>[Ee]xceeded (?:\w+ )?memory limit))"},
    {kCancelled, "CANCELLED AT", R"(\*\*\* (?P<text>(?:JOB|STEP) \S+ ON \S+ CANCELLED AT [^*]*[^* ]))"},
    {kCancelled, "srun: Terminating", R"((?P<text>srun: Terminating .*))"},
    {kCancelled, "Job step aborted", R"((?P<text>srun: Job step aborted))"},

    // PyTorch's MultiProcessTestCase, MultiProcContinuousTest and MultiThreadedTestCase.
    {kIdentity, "Started process", R"(Started process (?P<rank>\d+) with pid (?P<pid>\d+))"},
    {kEnded, "exiting process", R"(^exiting process (?P<rank>\d+) with exit code: (?P<status>\d+))"},
    {kEnded, "terminating remaining",
     R"(Process (?P<rank>\d+) terminated with exit code (?P<status>\d+), terminating)"},
    {kRaisedBy, "and exception:", R"(Process (?P<rank>\d+) exited with error code \d+ and exception:)"},
    {kRaisedBy, "exited with exception", R"(Thread (?P<rank>\d+) exited with exception:)"},
    {kEnded, "exited with error code", R"(Process(?:es)? (?P<ranks>\d[\d ]*) exited with error code (?P<status>\d+))"},
    {kEnded, "exit code to match",
     R"(Expect process (?P<rank>\d+) exit code to match Process 0 exit code of -?\d+, but got (?P<status>-?\d+))"},
    {kEnded, "exit code to match", R"(exit code to match Process (?P<rank>0) exit code of (?P<status>-?\d+))"},
    {kEnded, " for pid: ",
     R"(Expected (?:zero )?exit code (?:-?\d+ )?but got (?P<status>-?\d+) for pid: (?P<pid>\d+))", 0, 0},
    {.meaning = kMisleading, .keyword = "exit code ", .pattern = R"(^Expect.* exit code .*but got -?\d)",
     .remark = "an assertion that scalars are not equal is only the harness comparing exit codes"},
    {kStackOf, "timed out with traceback", R"(Process (?P<rank>\d+) timed out with traceback)"},
    {kTimedOut, "Timing out after", R"((?P<text>Timing out after \d+ seconds) and killing)"},
    {kTimedOut, "terminated or timed out", R"((?:Process|Thread) \d+ terminated or (?P<text>timed out after \d+))"},
    {kRelayed, "in worker process:", R"(Exception in worker process:$)"},
    {kEnded, "Detected failure from", R"(Detected failure from Rank (?P<rank>\d+) in)", 1},
    {kTestCommand, "python ", R"(^(?P<text>(?:[A-Z_0-9]+=\S+ )*python \S+\.py (?:-k )?[\w.]*[Tt]est[\w.]*)$)"},

    // NCCL, Gloo, oneCCL and TORCH_DISTRIBUTED_DEBUG=DETAIL.
    {kWaitedIn, "operation timeout: Work",
     R"((?:\[Rank (?P<member>\d+)\] )?Watchdog caught collective operation timeout: Work\w+\((?:SeqNum=)"
     R"((?P<number>\d+), )?(?P<text>OpType=.*?), Timeout)"},
    {kEnqueued, "ast enqueued",
     R"(\[(?:PG (?:ID \d+ PG GUID )?(?P<group>\w+)[^\]]*)?Rank (?P<member>\d+)\].*[Ll]ast enqueued (?:NCCL)"
     R"( )?work: (?P<number>-?\d+))"},
    {kError, "terminated with exception",
     R"(^(?:\[(?:PG [^\]]*)?Rank (?P<member>\d+)\] )?(?P<text>(?:NCCL|Process group) watchdog thread terminated)"
     R"( with exception: .*))"},
    {kError, "watchdog got stuck",
     R"(^\[(?:PG [^\]]*)?Rank (?P<member>\d+)\] (?P<text>ProcessGroupNCCL's watchdog got stuck for \d+ seconds))"},
    {kLoggedError, "NCCL WARN", R"((?P<text>NCCL WARN .*(?:Connection closed by remote|Connection reset by peer).*))"},
    {kAbsent, "but didn't join", R"(\[(?P<ranks>[\d, ]+)\] finished collective #\d+, but didn't join)"},
    {kAbsent, "failed to pass monitored", R"(Ranks? (?P<ranks>\d[\d, ]*) failed to pass monitoredBarrier)"},
    {kCalled, "mismatch between collectives",
     R"(on ranks\. Rank (?P<member>\d+) is running (?:inconsistent )?collective: (?:CollectiveFingerPrint\()?)"
     R"((?P<text>.*?)(?:, TensorDeviceTypes|\)|$))"},
    {kOtherCalled, "mismatch between collectives",
     R"(but Rank (?P<member>\d+) is running collective: CollectiveFingerPrint\((?P<text>.*?)(?:,)"
     R"( TensorDeviceTypes|\)))"},
    {kCalled, "DDP expects same model", R"(but Rank (?P<member>\d+) has (?P<text>\d+ params))"},
    {kOtherCalled, "DDP expects same model", R"(while rank (?P<member>\d+) has inconsistent (?P<text>\d+ params))"},
    {kDisagreed, "op.preamble.length", R"((?P<text>op\.preamble\.length <= op\.nbytes\. \d+ vs \d+))"},
    {.meaning = kMisleading, .keyword = "CCL_WARN", .pattern = R"(\|CCL_WARN\| (?:did not find|could not get|value of))",
     .remark = "the CCL_WARN lines about oneCCL's settings are routine"},
    {kLoggedError, "CCL_ERROR", R"((?P<text>\|CCL_ERROR\| .*))"},

    // pytest, with xdist and its plug-ins for reruns and timeouts; unittest; GoogleTest.
    {kTestBegins, ".py::",
     R"(^(?P<file>\S+\.py)::(?P<test>[\w:]+(?:\[.*?\])?)(?: <- \S+)?(?: )"
     R"((?P<outcome>PASSED|FAILED|ERROR|SKIPPED|XFAIL|XPASS|RERUN)\b| |$))"},
    {kTestOutcome, ".py::",
     R"(^(?:\[gw\d+\] (?:\[ *\d+%\] )?)?(?P<outcome>PASSED|FAILED|ERROR|XFAIL|RERUN) (?:\[[\d.]+s\] )?)"
     R"((?P<file>\S+\.py)::(?P<test>[\w:]+(?:\[.*?\])?)(?: - (?P<text>.*)| |$))"},
    {kTestOutcome, "PASSED", R"(^(?P<outcome>PASSED)(?: +\[[^\]]*\])*$)"},
    {kTestOutcome, "FAILED", R"(^(?P<outcome>FAILED)(?: +\[[^\]]*\])*$)"},
    {kTestOutcome, "XFAIL", R"(^(?P<outcome>XFAIL)(?: |$))"},
    {kTestOutcome, "RERUN", R"(^(?P<outcome>RERUN)(?: +\[[^\]]*\])*$)"},
    {kTestOutcome, "ded in new process", R"(^Test (?P<outcome>succe+ded) in new process)"},
    {kTestReport, "____ ", R"(^_+ (?:ERROR at \w+ of |ERROR collecting )?(?P<test>\S*[Tt]est.*?) _+$)"},
    {kTestReport, "_ Test", R"(^_{1,3} (?P<test>Test.*?) _+$)"},
    {kTestReport, "_ test", R"(^_{1,3} (?P<test>test.*?) _+$)"},
    {kSection, "==== ",
     R"(^=+ (?P<text>FAILURES|ERRORS|PASSES|XFAILURES|XPASSES|RERUNS|warnings summary|short test summary|test)"
     R"( session starts).* =+$)"},
    {kSection, "- Captured ", R"(^-+ (?P<text>Captured) )"},
    {kSessionEnds, " passed", R"(^(?:=+ )?(?:\d+ \w+,? )+in [\d.]+ ?s)"},
    {kSessionEnds, " failed", R"(^(?:=+ )?\d+ failed,? (?:\d+ \w+,? )*in [\d.]+ ?s)"},
    {kFailed, " failed", R"(^(?:=+ )?(?P<text>[1-9]\d* failed,? (?:\d+ \w+,? )*in [\d.]+ ?s))"},
    {kFailed, "crashed while running", R"((?P<text>worker '?gw\d+'? crashed) while running)"},
    {kTimedOut, "Failed: Timeout", R"(^Failed: (?P<text>Timeout.*))"},
    {kTimedOut, "+ Timeout +", R"(^\++ (?P<text>Timeout) \++$)"},
    {kTestBegins, ") ...",
     R"(^(?P<test>test\w*) \((?P<suite>[\w.]+)\) \.\.\.(?: (?P<outcome>ok|FAIL|ERROR|skipped|expected failure)(?:)"
     R"( |$))?)"},
    {kTestOutcome, "expected failure", R"(^(?P<outcome>expected failure))"},
    {kTestReport, "FAIL:", R"(^FAIL: (?P<test>\w+) \((?P<suite>[\w.]+)\))"},
    {kTestReport, "ERROR:", R"(^ERROR: (?P<test>test\w*|setUp\w+|tearDown\w+) \((?P<suite>[\w.]+)\))"},
    {kTestReport, "s]: test", R"(^(?:FAIL|ERROR) \[[\d.]+s\]: (?P<test>\w+) \((?P<suite>[\w.]+)\))"},
    {kSessionEnds, " test in ", R"(^Ran 1 test in )"},
    {kSessionEnds, " tests in ", R"(^Ran \d+ tests in )"},
    {kFailed, "FAILED (", R"(^(?P<text>FAILED \((?:failures|errors|unexpected successes)=.*\)))"},
    {kTestBegins, "[ RUN      ]", R"(^\[ RUN +\] (?P<test>[\w./]+))"},
    {kTestOutcome, "[       OK ]", R"(^\[ +(?P<outcome>OK) \] (?P<test>[\w./]+))"},
    {kTestOutcome, "[  FAILED  ]", R"(^\[  (?P<outcome>FAILED)  \] (?P<test>[\w/]+\.[\w/]+))"},

    // GitHub Actions, CircleCI, GitLab and Jenkins.
    {kJobCommand, "torchrun ", R"(^(?:##\[group\]Run |\$ )?(?P<text>torchrun .*))"},
    {kFailed, "Process completed with", R"((?P<text>Process completed with exit code [1-9]\d*))"},
    {kFailed, "Exited with code", R"(^(?P<text>Exited with code (?:exit status )?[1-9]\d*))"},
    {kFailed, "Job failed", R"(^ERROR: (?P<text>Job failed.*))"},
    {kFailed, "script returned exit", R"(^ERROR: (?P<text>script returned exit code \d+))"},
    {kFailed, "Finished: FAILURE", R"(^(?P<text>Finished: FAILURE))"},
    {kTimedOut, "Too long with no output", R"(^(?P<text>Too long with no output.*))"},
    {kCancelled, "operation was canceled", R"(\](?P<text>The operation was canceled))"},
    {kCancelled, "has timed out after", R"(\](?P<text>The action.* has timed out after \d+ minutes))"},
    {kCancelled, "maximum execution time", R"((?P<text>exceeded the maximum execution time.*))"},
});
// clang-format on

}  // namespace

std::span<const Dialect> dialects() { return kDialects; }

}  // namespace rankwise::failure
