#include "failure/blame/error_kind.hpp"

#include "base/lowercase.hpp"
#include "failure/blame/backend_blame.hpp"
#include "failure/blame/rank_details.hpp"

namespace rankwise::failure {

RankError::Kind kind_of(const std::string& text) {
  if (const std::optional<RankError::Kind> kind = kind_of_backend_error(text)) {
    return *kind;
  }
  // No backend raises these types, though a mistake in calling a backend may well mention "c10d" and "timeout".
  constexpr std::array kOwnTypes{"AttributeError",    "TypeError",          "NameError",           "KeyError",
                                 "IndexError",        "ImportError",        "ModuleNotFoundError", "SyntaxError",
                                 "UnboundLocalError", "NotImplementedError"};
  if (std::ranges::any_of(kOwnTypes, [&](const char* type) { return text.starts_with(type); })) {
    return RankError::Kind::kOwn;
  }
  const std::string lower = base::lowercase(text);
  // A data loader's broken download is the rank's own failure, so a network error counts only if it names a backend.
  const bool from_backend = mentions(lower, {"gloo",
                                             "nccl",
                                             "tcpstore",
                                             "c10d",
                                             "distnetworkerror",
                                             "diststoreerror",
                                             "distbackenderror",
                                             "pair.cc",
                                             "unbound_buffer.cc",
                                             "oneccl",
                                             "xccl",
                                             "tensorpipe",
                                             "rpcerr:",
                                             "monitoredbarrier",
                                             "store based barrier",
                                             "ccl_error",
                                             "ccl::",
                                             "hccl",
                                             "rccl",
                                             "watchdog caught"});
  const bool lost_connection =
      mentions(lower, {"connection closed", "connection reset", "connection refused", "broken pipe", "socket closed",
                       "socket unexpectedly closed", "failed to recv", "econnreset", "econnrefused", "epipe",
                       "pipe closed", "endpoint is not connected", "connectfullmesh"});
  const bool blames_peer =
      mentions(lower, {"remote process", "ncclremoteerror", "communicator was aborted", "remote peer",
                       "this error originated at", "remote rank", "successfully reached monitoredbarrier"});
  if ((from_backend && !text.starts_with("ValueError") &&
       mentions(lower, {"timed out", "times out", "timeout", "failed to pass monitoredbarrier in"})) ||
      mentions(lower, {"runtimeerror: socket timeout", "timed out in _all_gather", "timed out waiting in _all_gather",
                       "watchdog got stuck", "monitored barrier encountered error"})) {
    return RankError::Kind::kTimeout;
  }
  if ((from_backend && (lost_connection || blames_peer)) ||
      mentions(lower, {"connection closed by peer", "runtimeerror: connection reset by peer"})) {
    return RankError::Kind::kLostPeer;
  }
  if (mentions(lower, {"memoryerror", "out of memory", "can't allocate memory", "std::bad_alloc",
                       "out of shared memory", "out_of_device_memory", "status_alloc_failed"})) {
    return RankError::Kind::kMemory;
  }
  const bool is_comparison = mentions(
      lower, {"tensor-likes are not", "scalars are not close", "scalars are not equal", "failed to compare as equal",
              "tensors are not close", "not equal to tolerance", "arrays are not"});
  return is_comparison ? RankError::Kind::kComparison : RankError::Kind::kOwn;
}

}  // namespace rankwise::failure
