#pragma once

#include <vector>

#include "client/ftctl/console.h"
#include "ft/v1/event.pb.h"

namespace ft::ftctl {

// The steps and evaluations that lead to a job's weights. A job that goes back to a checkpoint
// repeats steps, and only their last run counts.
class History {
 public:
  void Add(const v1::Event& event);

  // Both in order of step.
  const std::vector<v1::Event>& steps() const { return steps_; }
  const std::vector<v1::Event>& evals() const { return evals_; }

 private:
  std::vector<v1::Event> steps_;
  std::vector<v1::Event> evals_;
};

inline double Seconds(const google::protobuf::Timestamp& time) {
  return static_cast<double>(time.seconds()) + time.nanos() / 1e9;
}

// The training loss as a curve and the evaluation loss as dots, with a row below `size` for the
// steps. Empty before the second step.
Lines PlotLoss(const History& history, TerminalSize size);

}  // namespace ft::ftctl
