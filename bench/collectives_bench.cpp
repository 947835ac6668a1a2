// The C++ half of collectives.py, which starts it under mpirun: collectives_bench BYTES...
// Prints one line for each case: operation, dtype, bytes, and microseconds for Rankwise, Open MPI and memcpy.
#include <benchmark/benchmark.h>
#include <fmt/format.h>
#include <mpi.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <functional>
#include <vector>

#include "rankwise/comm.hpp"

namespace {

using Step = std::function<void()>;

struct Case {
  const char* operation;
  Step backend;
  Step mpi;  ///< Empty where MPI has no such call: it cannot add bfloat16.
  int trips = 1;
};

constexpr int kBatches = 9;
constexpr double kBatchSeconds = 0.01;

/// Seconds for each call, on the slowest rank.
double time_batch(const rankwise::Group& group, const Step& step, int calls) {
  group->barrier()->wait();
  step();
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < calls; ++i) {
    step();
  }
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  std::vector slowest{at::full({1}, taken.count() / calls, at::kDouble)};
  group->allreduce(slowest, {.reduceOp = c10d::ReduceOp::MAX})->wait();
  return slowest.front().item<double>();
}

/// The steps alternate, so that a slow period of the machine affects all of them equally.
std::vector<double> median_seconds(const rankwise::Group& group, const std::vector<Step>& steps) {
  const std::vector<int> calls = c10::fmap(steps, [&](const Step& step) {
    return step ? std::clamp(static_cast<int>(kBatchSeconds / time_batch(group, step, 3)), 2, 20'000) : 0;
  });
  std::vector<std::array<double, kBatches>> seconds(steps.size());
  for (int batch = 0; batch < kBatches; ++batch) {
    for (size_t i = 0; i < steps.size(); ++i) {
      seconds[i][batch] = steps[i] ? time_batch(group, steps[i], calls[i]) : 0;
    }
  }
  std::ranges::for_each(seconds, std::ranges::sort);
  return c10::fmap(seconds, [](const auto& each) { return each[kBatches / 2]; });
}

void measure(const rankwise::Group& group, at::ScalarType dtype, std::int64_t bytes) {
  const int rank = group->getRank();
  const int count = static_cast<int>(bytes / static_cast<std::int64_t>(c10::elementSize(dtype)));
  const int share = std::max(count / group->getSize(), 1);
  std::vector data{at::ones({count}, dtype)};
  at::Tensor copy = at::ones({count}, dtype);
  at::Tensor whole = at::ones({share * group->getSize()}, dtype);
  at::Tensor piece = at::ones({share}, dtype);
  MPI_Datatype type = dtype == at::kFloat ? MPI_FLOAT : MPI_UINT16_T;
  const auto if_float = [&](Step step) { return dtype == at::kFloat ? std::move(step) : Step(); };
  void* const first = data[0].data_ptr();

  const auto there_and_back = [&](const Step& send, const Step& receive) -> Step {
    return [first_step = rank % 2 == 0 ? send : receive, second_step = rank % 2 == 0 ? receive : send] {
      first_step();
      second_step();
    };
  };
  const auto refill = [&] { std::memset(piece.data_ptr(), 1, piece.nbytes()); };
  const int peer = rank ^ 1;
  const std::vector<Case> cases{
      {"all_reduce", [&] { group->allreduce(data, {.asyncOp = false}); },
       if_float([&] { MPI_Allreduce(MPI_IN_PLACE, first, count, type, MPI_SUM, MPI_COMM_WORLD); })},
      {"async_all_reduce", [&] { group->allreduce(data)->wait(); }, if_float([&] {
         MPI_Request request = MPI_REQUEST_NULL;
         MPI_Iallreduce(MPI_IN_PLACE, first, count, type, MPI_SUM, MPI_COMM_WORLD, &request);
         MPI_Wait(&request, MPI_STATUS_IGNORE);
       })},
      {"all_gather", [&] { group->_allgather_base(whole, piece, {.asyncOp = false}); },
       [&] { MPI_Allgather(piece.data_ptr(), share, type, whole.data_ptr(), share, type, MPI_COMM_WORLD); }},
      // MPI reads the peer's input in place, and so finds it in its own cache when it never changes.
      {"fill_and_all_gather",
       [&] {
         refill();
         group->_allgather_base(whole, piece, {.asyncOp = false});
       },
       [&] {
         refill();
         MPI_Allgather(piece.data_ptr(), share, type, whole.data_ptr(), share, type, MPI_COMM_WORLD);
       }},
      {"reduce_scatter", [&] { group->_reduce_scatter_base(piece, whole, {.asyncOp = false}); }, if_float([&] {
         MPI_Reduce_scatter_block(whole.data_ptr(), piece.data_ptr(), share, type, MPI_SUM, MPI_COMM_WORLD);
       })},
      {"send_recv",
       there_and_back([&] { group->send(data, peer, 0)->wait(); }, [&] { group->recv(data, peer, 0)->wait(); }),
       there_and_back([&] { MPI_Send(first, count, type, peer, 0, MPI_COMM_WORLD); },
                      [&] { MPI_Recv(first, count, type, peer, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE); }),
       2}};
  // The baseline: one rank copies while the others are idle.
  const Step copy_alone = [&, to = copy.data_ptr()] {
    if (rank == 0) {
      benchmark::DoNotOptimize(std::memcpy(to, first, bytes));
    }
  };
  for (const Case& each : cases) {
    const std::vector<double> seconds = median_seconds(group, {each.backend, each.mpi, copy_alone});
    if (rank == 0) {
      fmt::print("{} {} {} {:.3f} {:.3f} {:.3f}\n", each.operation, c10::getDtypeNames(dtype).first, bytes,
                 1e6 * seconds[0] / each.trips, 1e6 * seconds[1] / each.trips, 1e6 * seconds[2]);
    }
  }
}

}  // namespace

int main(int count, char** arguments) {
  // Without MPI_THREAD_MULTIPLE, so that Open MPI takes no locks.
  MPI_Init(&count, &arguments);
  {
    const rankwise::Group group = rankwise::join();
    for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16}) {
      for (int i = 1; i < count; ++i) {
        measure(group, dtype, std::stoll(arguments[i]));
      }
    }
  }
  MPI_Finalize();
}
