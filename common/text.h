#pragma once

#include <cstdint>
#include <string>

namespace ft {

// "512 B", "1.5 GiB".
std::string FormatBytes(int64_t bytes);

// "0.4s", "42s", "3m05s", "2h10m".
std::string FormatDuration(double seconds);

// "1,234,567".
std::string FormatCount(int64_t count);

}  // namespace ft
