#pragma once

#include <cstdint>
#include <string_view>

#include "worker/data/jinja/runtime.h"

// Python's string operations, on text that keeps its origins.

namespace ft::data::jinja {

enum class Side : uint8_t { kLeft, kRight, kBoth };

// Strips whitespace, or the characters of `set` if that is a string.
std::string_view StripView(std::string_view text, Side side, const Value& set = Value::Null());
Text Strip(const Text& text, Side side, const Value& set, Budget& budget);

// As string_view::find, in linear time.
size_t Search(std::string_view text, std::string_view part, size_t from = 0);
int64_t CountCharacters(std::string_view text);
List Characters(const Text& text, Budget& budget);

// A negative `limit` is none. A null `separator` splits at runs of whitespace.
List Split(const Text& text, const Value& separator, int64_t limit, Budget& budget);
List SplitLines(const Text& text, Budget& budget);
Text Join(const List& items, const Text& separator, Budget& budget);
Text Replace(const Text& text, const Value& from, const Text& to, int64_t limit, Budget& budget);

// str.title starts a word at each letter after a non-letter, and the `title` filter only after a
// space, a dash or a bracket.
enum class Case : uint8_t { kLower, kUpper, kCapitalized, kTitleMethod, kTitleFilter };
Text ChangeCase(const Text& text, Case target);

// Escapes for HTML, unless the value is markup already.
Text ToMarkup(const Value& value);

// `format % values`, with %s and %d.
Text FormatPercent(const Text& format, std::span<const Value> values, Budget& budget);
// str.format, with plain fields.
Text FormatBraces(const Text& format, const Arguments& arguments);

}  // namespace ft::data::jinja
