#include "worker/train/split.h"

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <algorithm>

namespace ft::train {
namespace {

RC_GTEST_PROP(SplitStep, TakesEachItemOnceInEvenSharesOfEqualCount, ()) {
  std::vector<Item> items;
  for (const int tokens : *rc::gen::container<std::vector<int>>(rc::gen::inRange(1, 300))) {
    items.push_back({tokens, tokens * (1 + tokens / 100.0)});
  }
  const int ranks = *rc::gen::inRange(1, 9);
  const int64_t most_tokens = *rc::gen::inRange(1, 1000);
  const size_t count = SplitStep(items, most_tokens, ranks, 0).size();
  std::vector<int> uses(items.size());
  std::vector<double> loads(ranks);
  double costliest = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    const auto batches = SplitStep(items, most_tokens, ranks, rank);
    RC_ASSERT(batches.size() == count && count >= 1);
    for (const std::vector<int64_t>& batch : batches) {
      int64_t tokens = 0;
      for (const int64_t item : batch) {
        ++uses[item];
        tokens += items[item].tokens;
        loads[rank] += items[item].cost;
        costliest = std::max(costliest, items[item].cost);
      }
      RC_ASSERT(tokens <= most_tokens || batch.size() == 1);
    }
  }
  RC_ASSERT(uses == std::vector<int>(items.size(), 1));
  RC_ASSERT(std::ranges::max(loads) - std::ranges::min(loads) <= costliest + 1e-6);
}

TEST(SplitStep, ALongRowHasARankToItself) {
  const std::vector<Item> items = {{10, 10}, {30, 40}, {10, 10}, {10, 10}, {10, 10}};
  EXPECT_EQ(SplitStep(items, 100, 2, 0), (std::vector<std::vector<int64_t>>{{1}}));
  EXPECT_EQ(SplitStep(items, 100, 2, 1), (std::vector<std::vector<int64_t>>{{0, 2, 3, 4}}));
}

}  // namespace
}  // namespace ft::train
