#pragma once

#include <optional>
#include <string>
#include <string_view>

// Byte-level vocabularies spell each byte as one printable character, such as "Ġ" for a space.

namespace ft::data {

std::string SpellBytes(std::string_view bytes);

// Empty if a character stands for no byte.
std::optional<std::string> UnspellBytes(std::string_view spelling);

}  // namespace ft::data
