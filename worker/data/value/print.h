#pragma once

#include <limits>
#include <optional>
#include <string>

#include "worker/data/value/value.h"

// Values as text, byte for byte as Python writes them. Strings keep their origins.

namespace ft::data {

// The arguments of json.dumps.
struct JsonStyle {
  std::optional<std::string> indent;
  std::string item_separator = ", ";
  std::string key_separator = ": ";
  bool ensure_ascii = false;
  bool sort_keys = false;
  // Longer output is an InputError.
  size_t max_bytes = std::numeric_limits<size_t>::max();
};

Text ToJson(const Value& value, const JsonStyle& style = {});

// str(value). An undefined value is empty.
void Print(const Value& value, Text& out);
Text ToText(const Value& value);

}  // namespace ft::data
