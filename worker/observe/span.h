#pragma once

#include <ATen/record_function.h>

#include <string>

namespace ft::observe {

// Names a stretch of work in a trace. It costs a branch while no trace is being taken.
class Span {
 public:
  explicit Span(const char* name, int unit = -1) : record_(at::RecordScope::USER_SCOPE) {
    if (!record_.isActive()) return;
    record_.before(unit < 0 ? std::string(name) : std::string(name) + " " + std::to_string(unit));
  }

 private:
  at::RecordFunction record_;
};

}  // namespace ft::observe
