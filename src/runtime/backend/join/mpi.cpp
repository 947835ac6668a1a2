#include "runtime/backend/join/mpi.hpp"

#include "base/error.hpp"

#ifndef RANKWISE_WITH_MPI

c10::intrusive_ptr<rankwise::runtime::MpiBackend> rankwise::runtime::mpi_world() {
  throw base::Error("join: this job needs MPI, and Rankwise was built without it; install MPI and build again");
}

#else

#include <fmt/format.h>
#include <mpi.h>

#include <cstdlib>

#include "runtime/backend/backend_transport.hpp"

namespace rankwise::runtime {
namespace {

/// Set once a transfer has been abandoned half way. MPI could then write to freed memory in any later call, and
/// MPI_Finalize would wait for the peer.
std::atomic<bool> abandoned{false};

void check(int status, const char* call) {
  if (status != MPI_SUCCESS) {
    std::string text(MPI_MAX_ERROR_STRING, '\0');
    int length = 0;
    MPI_Error_string(status, text.data(), &length);
    throw base::Error(fmt::format("{}: {}", call, text.substr(0, length)));
  }
}

bool is_usable() {
  int finalized = 0;
  MPI_Finalized(&finalized);
  return finalized == 0 && !abandoned.load();
}

void require_usable() {
  if (!is_usable()) {
    throw base::Error("MPI has ended, or a transfer was abandoned earlier");
  }
}

class MpiWork final : public c10d::Work {
 public:
  template <typename Post>
  MpiWork(const char* call, const Post& post) : call_(call) {
    require_usable();
    check(post(&request_), call);
  }

  ~MpiWork() override {
    if (request_ != MPI_REQUEST_NULL && is_usable()) {
      int ended = 0;
      MPI_Cancel(&request_);
      MPI_Test(&request_, &ended, MPI_STATUS_IGNORE);
      abandoned = abandoned || ended == 0;
    }
  }

  // Polls, because MPI_Wait has no timeout and never sleeps.
  bool wait(Timeout timeout) override {
    const Clock::time_point start = Clock::now();
    const Clock::time_point deadline = deadline_after(timeout == kNoTimeout ? Timeout::max() : timeout);
    for (int ended = 0; !aborted_.load();) {
      require_usable();
      check(MPI_Test(&request_, &ended, &status_), call_);
      const Clock::time_point now = Clock::now();
      if (ended != 0 || now >= deadline) {
        abandoned = abandoned || ended == 0;
        return ended != 0;
      }
      // Only MPI_Test advances a long message, so the sleeps begin late and are short.
      now - start < std::chrono::milliseconds(50) ? std::this_thread::yield()
                                                  : std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
    return false;
  }

  void abort() override { aborted_.store(true); }
  [[nodiscard]] int sourceRank() const override { return status_.MPI_SOURCE; }

 private:
  const char* call_;
  MPI_Request request_ = MPI_REQUEST_NULL;
  MPI_Status status_{};
  std::atomic<bool> aborted_{false};
};

int query(int (*getter)(MPI_Comm, int*), MPI_Comm communicator) {
  int answer = 0;
  check(getter(communicator, &answer), "asking a communicator");
  return answer;
}

class Communicator final : public MpiBackend {
 public:
  explicit Communicator(MPI_Comm owned)
      : MpiBackend(query(MPI_Comm_rank, owned), query(MPI_Comm_size, owned)), own_(owned) {
    MPI_Comm_set_errhandler(own_, MPI_ERRORS_RETURN);
  }
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  ~Communicator() override {
    if (is_usable()) {
      MPI_Comm_free(&own_);
    }
  }

  const std::string getBackendName() const override { return kMpiBackendName; }

  c10::intrusive_ptr<c10d::Work> send(std::vector<at::Tensor>& tensors, int peer, int tag) override {
    const at::Tensor& bytes = tensors.front();
    return c10::make_intrusive<MpiWork>("MPI_Isend", [&](MPI_Request* request) {
      return MPI_Isend(bytes.const_data_ptr(), static_cast<int>(bytes.nbytes()), MPI_BYTE, peer, tag, own_, request);
    });
  }

  c10::intrusive_ptr<c10d::Work> recv(std::vector<at::Tensor>& tensors, int peer, int tag) override {
    const at::Tensor& bytes = tensors.front();
    return c10::make_intrusive<MpiWork>("MPI_Irecv", [&](MPI_Request* request) {
      return MPI_Irecv(bytes.mutable_data_ptr(), static_cast<int>(bytes.nbytes()), MPI_BYTE, peer, tag, own_, request);
    });
  }

  c10::intrusive_ptr<c10d::Work> recvAnysource(std::vector<at::Tensor>& tensors, int tag) override {
    return recv(tensors, MPI_ANY_SOURCE, tag);
  }

  std::vector<std::string> all_gather_text(const std::string& own) override {
    using Text = std::array<char, 512>;
    Text text{};
    own.copy(text.data(), text.size() - 1);
    std::vector<Text> all(size_);
    check(MPI_Allgather(&text, sizeof text, MPI_CHAR, all.data(), sizeof text, MPI_CHAR, own_), "MPI_Allgather");
    return c10::fmap(all, [](const Text& each) { return std::string(each.data()); });
  }

  c10::intrusive_ptr<MpiBackend> select(const std::vector<int>& ranks) override {
    require_usable();
    MPI_Group all = MPI_GROUP_NULL;
    MPI_Group some = MPI_GROUP_NULL;
    MPI_Comm selected = MPI_COMM_NULL;
    check(MPI_Comm_group(own_, &all), "MPI_Comm_group");
    check(MPI_Group_incl(all, static_cast<int>(ranks.size()), ranks.data(), &some), "MPI_Group_incl");
    // MPI keeps this tag apart from those of messages.
    const int status = MPI_Comm_create_group(own_, some, 0, &selected);
    MPI_Group_free(&some);
    MPI_Group_free(&all);
    check(status, "MPI_Comm_create_group");
    return c10::make_intrusive<Communicator>(selected);
  }

 private:
  MPI_Comm own_;
};

void start_mpi() {
  int started = 0;
  int level = MPI_THREAD_SINGLE;
  MPI_Initialized(&started);
  if (started != 0) {
    MPI_Query_thread(&level);
  } else {
    check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level), "MPI_Init_thread");
    // MPI_Finalize waits for all ranks, so one that has failed leaves without it and lets the launcher end the job.
    ::on_exit(
        [](int status, void*) {
          if (status == 0 && is_usable()) {
            MPI_Finalize();
          }
        },
        nullptr);
  }
  if (level < MPI_THREAD_MULTIPLE) {
    throw base::Error(
        "join: MPI must run at MPI_THREAD_MULTIPLE; ask MPI_Init_thread for it, or leave starting MPI to join");
  }
}

}  // namespace

c10::intrusive_ptr<MpiBackend> mpi_world() {
  start_mpi();
  MPI_Comm copy = MPI_COMM_NULL;
  check(MPI_Comm_dup(MPI_COMM_WORLD, &copy), "MPI_Comm_dup");
  return c10::make_intrusive<Communicator>(copy);
}

}  // namespace rankwise::runtime

#endif
