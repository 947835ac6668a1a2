// Apart from the rest of RankTest, because c10d's headers are slow to compile.
#include <torch/csrc/distributed/c10d/FileStore.hpp>

#include "rankwise/gtest_ranks.hpp"
#include "testing/multirank/gtest/rank_side.hpp"

namespace rankwise::testing {

c10::intrusive_ptr<c10d::Store> RankTest::store() const {
  // It lasts as long as the process, since a FileStore removes its file once enough of its kind are destroyed.
  static const auto* const kStore = new c10::intrusive_ptr<c10d::Store>(
      c10::make_intrusive<c10d::FileStore>(rank_orders()->folder / "store", world_size()));
  return *kStore;
}

}  // namespace rankwise::testing
