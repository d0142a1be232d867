#include "worker/train/split.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <queue>

namespace ft::train {
namespace {

// Each item goes where it leaves the least room. They come longest first.
std::vector<std::vector<int64_t>> FillMicroBatches(const std::vector<Item>& items,
                                                   const std::vector<int64_t>& share,
                                                   int64_t most_tokens) {
  std::vector<std::vector<int64_t>> batches;
  std::multimap<int64_t, size_t> by_room;
  for (const int64_t item : share) {
    auto tightest = by_room.lower_bound(items[item].tokens);
    if (tightest == by_room.end()) {
      tightest = by_room.emplace(most_tokens, batches.size());
      batches.emplace_back();
    }
    auto entry = by_room.extract(tightest);
    batches[entry.mapped()].push_back(item);
    entry.key() -= items[item].tokens;
    by_room.insert(std::move(entry));
  }
  return batches;
}

}  // namespace

std::vector<std::vector<int64_t>> SplitStep(const std::vector<Item>& items, int64_t most_tokens,
                                            int ranks, int rank) {
  std::vector<int64_t> order(items.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int64_t item) { return items[item].cost; });

  // The costliest item left goes to the rank with the least so far.
  using Load = std::pair<double, int>;
  std::priority_queue<Load, std::vector<Load>, std::greater<>> loads;
  for (int each = 0; each < ranks; ++each) loads.emplace(0, each);
  std::vector<std::vector<int64_t>> shares(ranks);
  for (const int64_t item : order) {
    const auto [load, lightest] = loads.top();
    loads.pop();
    shares[lightest].push_back(item);
    loads.emplace(load + items[item].cost, lightest);
  }

  size_t count = 1;
  std::vector<std::vector<int64_t>> own;
  for (int each = 0; each < ranks; ++each) {
    std::vector<std::vector<int64_t>> batches = FillMicroBatches(items, shares[each], most_tokens);
    count = std::max(count, batches.size());
    if (each == rank) own = std::move(batches);
  }
  own.resize(count);
  return own;
}

}  // namespace ft::train
