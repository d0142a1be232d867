#pragma once

#include <filesystem>

namespace ft::observe {

// One Kineto trace of this thread and its GPU. Only one may exist at a time.
class Trace {
 public:
  // Sets the profiler up. What runs until Start warms it, and is not recorded.
  Trace(bool gpu, bool with_stack);

  void Start();

  // Writes `rank-N.trace.json` in Chrome's format and `rank-N.txt`, which has the time's split and
  // the top kernels and operators, per step. Rank 0's table is also `summary.txt`.
  void Finish(const std::filesystem::path& folder, int rank, int steps);

 private:
  bool gpu_;
  bool with_stack_;
};

}  // namespace ft::observe
