#pragma once

#include <arrow/result.h>

#include <string>
#include <utility>

#include "common/errors.h"
#include "common/text.h"

namespace ft::data {

inline void CheckArrow(const arrow::Status& status, const std::string& file) {
  if (!status.ok()) throw InputError("{}: {}", file, Printable(status.message().substr(0, 300)));
}

template <typename T>
T CheckArrow(arrow::Result<T> result, const std::string& file) {
  CheckArrow(result.status(), file);
  return std::move(result).ValueUnsafe();
}

}  // namespace ft::data
