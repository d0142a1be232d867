#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace ft::data {

inline bool IsContinuationByte(char byte) { return (byte & 0xC0) == 0x80; }

struct Character {
  // Negative for a byte that is not UTF-8.
  int32_t code = 0;
  size_t size = 0;
};

// The character that starts, or ends, at `position`.
Character CharacterAt(std::string_view text, size_t position);
Character CharacterBefore(std::string_view text, size_t position);

std::string EncodeUtf8(int32_t code);

// The offset of the first byte that is not UTF-8, or npos.
size_t FindInvalidUtf8(std::string_view text);

// Unicode's White_Space.
bool IsSpace(int32_t code);
// Where the run of such spaces that starts, or ends, at `position` has its other end.
size_t SkipSpaces(std::string_view text, size_t position);
size_t SkipSpacesBack(std::string_view text, size_t position);

std::string_view TrimAscii(std::string_view text);
// Trimmed and in ASCII lower case: the form in which names of columns and roles are compared.
std::string FoldName(std::string_view name);

// The user's text, quoted, shortened and escaped for a message.
std::string Quoted(std::string_view text);

}  // namespace ft::data
