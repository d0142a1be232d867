#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace ft {

// "512 B", "1.5 GiB".
std::string FormatBytes(int64_t bytes);

// "0.4s", "42s", "3m05s", "2h10m".
std::string FormatDuration(double seconds);

// "1,234,567".
std::string FormatCount(int64_t count);

// "1 step", "1,200 steps".
std::string Counted(int64_t count, std::string_view noun);

// Changes ASCII letters only.
std::string ToLower(std::string_view text);

// `from` must not be empty.
std::string ReplaceAll(std::string text, std::string_view from, std::string_view to);

bool IsUtf8(std::string_view text);

// `text` as valid UTF-8 that a terminal shows and does not obey: control characters, marks that
// reorder text and stray bytes become escapes such as \x1b. Those in `keep` pass.
std::string Printable(std::string_view text, std::string_view keep = "");

}  // namespace ft
