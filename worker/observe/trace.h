#pragma once

#include <filesystem>
#include <string>

namespace ft::observe {

// One Kineto trace of this thread and its GPU. Only one may exist at a time.
class Trace {
 public:
  // Sets the profiler up. What runs until Start warms it, and is not recorded.
  Trace(bool gpu, bool with_stack);

  void Start();

  // Writes `file` in Chrome's format, unless it is empty. Returns a table of the time's split and
  // the top kernels and operators, for one of the `steps` steps.
  std::string Finish(const std::filesystem::path& file, int64_t steps);

 private:
  bool gpu_;
  bool with_stack_;
};

}  // namespace ft::observe
