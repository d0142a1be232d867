#pragma once

#include <cstdint>
#include <vector>

namespace ft::train {

// What cannot be split: a row, or a preference pair.
struct Item {
  int64_t tokens = 0;
  double cost = 0;
};

// Deals a step's items to ranks so that their costs are even, and fills each rank's micro-batches
// with at most `most_tokens`; a longer item goes alone. Returns `rank`'s micro-batches, as indices
// into `items`. Every rank gets the same number of them, at least one, so some may be empty.
std::vector<std::vector<int64_t>> SplitStep(const std::vector<Item>& items, int64_t most_tokens,
                                            int ranks, int rank);

}  // namespace ft::train
