#pragma once

#include <gmock/gmock.h>

#include "proto/spec/spec.h"
#include "server/jobs/refusal.h"
#include "tests/server/paper_worker.h"
#include "tests/support/temp_folder.h"

namespace ft::server {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

inline v1::JobSpec TestSpec(const std::vector<std::string>& overrides = {}) {
  v1::JobSpec spec = spec::ParseJob("{model: a/b, data: {train: c/d}}", "job", overrides);
  spec::Resolve(spec);
  return spec;
}

// The status that `call` is refused with, or OK.
template <typename Call>
grpc::StatusCode RefusalOf(Call call) {
  try {
    call();
  } catch (const Refusal& refusal) {
    return refusal.code();
  }
  return grpc::OK;
}

}  // namespace ft::server
