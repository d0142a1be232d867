#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

namespace ft {

// Told how far a long activity has come. It may be called often and from any thread; the receiver
// thins the calls out. `total_bytes` is 0 if unknown.
using ProgressReporter =
    std::function<void(std::string_view activity, int64_t done_bytes, int64_t total_bytes)>;

}  // namespace ft
