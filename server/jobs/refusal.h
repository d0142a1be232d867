#pragma once

#include <grpcpp/support/status_code_enum.h>

#include <utility>

#include "common/errors.h"

namespace ft::server {

// A call that is turned down, with the status that says why. It has changed nothing.
class Refusal : public InputError {
 public:
  template <typename... Args>
  Refusal(grpc::StatusCode code, fmt::format_string<Args...> format, Args&&... args)
      : InputError(format, std::forward<Args>(args)...), code_(code) {}

  grpc::StatusCode code() const { return code_; }

 private:
  grpc::StatusCode code_;
};

}  // namespace ft::server
