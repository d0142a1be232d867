#include "worker/data/value/utf8.h"

#include <fmt/core.h>
#include <utf8proc.h>

#include <algorithm>
#include <array>

#include "common/text.h"

namespace ft::data {

Character CharacterAt(std::string_view text, size_t position) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(text.data()) + position;
  if (*bytes < 0x80) return {*bytes, 1};
  int32_t code = 0;
  const ssize_t size = utf8proc_iterate(bytes, text.size() - position, &code);
  return size > 0 ? Character{code, static_cast<size_t>(size)} : Character{-1, 1};
}

Character CharacterBefore(std::string_view text, size_t position) {
  size_t begin = position - 1;
  while (begin > 0 && position - begin < 4 && IsContinuationByte(text[begin])) --begin;
  const Character character = CharacterAt(text, begin);
  return begin + character.size == position ? character : Character{-1, 1};
}

std::string EncodeUtf8(int32_t code) {
  std::array<uint8_t, 4> bytes{};
  return {bytes.begin(), bytes.begin() + utf8proc_encode_char(code, bytes.data())};
}

size_t FindInvalidUtf8(std::string_view text) {
  for (size_t position = 0; position < text.size();) {
    if ((text[position] & 0x80) == 0) {
      ++position;
      continue;
    }
    const Character character = CharacterAt(text, position);
    if (character.code < 0) return position;
    position += character.size;
  }
  return std::string_view::npos;
}

bool IsSpace(int32_t code) {
  if (code < 0x80) return code == ' ' || (code >= '\t' && code <= '\r');
  const utf8proc_category_t category = utf8proc_category(code);
  return code == 0x85 || (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

size_t SkipSpaces(std::string_view text, size_t position) {
  while (position < text.size()) {
    const Character next = CharacterAt(text, position);
    if (!IsSpace(next.code)) break;
    position += next.size;
  }
  return position;
}

size_t SkipSpacesBack(std::string_view text, size_t position) {
  while (position > 0) {
    const Character previous = CharacterBefore(text, position);
    if (!IsSpace(previous.code)) break;
    position -= previous.size;
  }
  return position;
}

std::string_view TrimAscii(std::string_view text) {
  constexpr std::string_view kSpaces = " \t\r\n";
  const size_t begin = text.find_first_not_of(kSpaces);
  if (begin == std::string_view::npos) return {};
  return text.substr(begin, text.find_last_not_of(kSpaces) + 1 - begin);
}

std::string FoldName(std::string_view name) { return ToLower(TrimAscii(name)); }

std::string Quoted(std::string_view text) {
  size_t size = std::min<size_t>(text.size(), 60);
  while (size < text.size() && size > 56 && IsContinuationByte(text[size])) --size;
  return fmt::format("\"{}{}\"", Printable(text.substr(0, size)), size < text.size() ? "..." : "");
}

}  // namespace ft::data
