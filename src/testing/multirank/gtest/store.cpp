// A file of its own, because c10d's headers are slow to compile.
#include <torch/csrc/distributed/c10d/FileStore.hpp>

#include "rankwise/gtest_ranks.hpp"
#include "testing/multirank/gtest/rank_process.hpp"

namespace rankwise {

c10::intrusive_ptr<c10d::Store> RankTest::store() const {
  // The store is never destroyed, because a FileStore removes its file once enough instances have been.
  static const auto* const kStore = new c10::intrusive_ptr<c10d::Store>(
      c10::make_intrusive<c10d::FileStore>(testing::rank_settings()->folder / "store", world_size()));
  return *kStore;
}

}  // namespace rankwise
