#pragma once

#include <cstdint>
#include <vector>

#include "ft/v1/spec.pb.h"
#include "worker/data/token_rows.h"

namespace ft::data {

struct StepRows {
  // Indices into the TokenRows. The two rows of a preference pair stand side by side.
  std::vector<int64_t> rows;
  // From 1.
  int64_t epoch = 0;
  bool ends_epoch = false;
};

// Which rows make each optimizer step. That depends on the data, the seed and the batch size alone,
// so any step can be asked for in any order, on any rank.
class Schedule {
 public:
  // With `paired`, a pair counts as one row of `train.batch_size` and is never split.
  Schedule(TokenRows rows, bool paired, const v1::JobSpec& spec);

  int64_t steps() const;
  // `step` counts from 1.
  StepRows Step(int64_t step);

  // Over all of the job's steps.
  int64_t total_tokens() const;
  int64_t most_tokens_in_a_step() const;
  int64_t longest_row() const;
};

}  // namespace ft::data
