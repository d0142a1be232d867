#include "worker/data/tokenizer/byte_level.h"

#include <array>

#include "worker/data/value/utf8.h"

namespace ft::data {
namespace {

struct Alphabet {
  // Visible Latin-1 bytes stand for themselves, and the others take U+0100 onwards, in order.
  constexpr Alphabet() {
    bytes.fill(-1);
    for (int byte = 0, next = 256; byte < 256; ++byte) {
      const bool visible = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
      codes[byte] = visible ? byte : next++;
      bytes[codes[byte]] = byte;
    }
  }

  std::array<int, 256> codes{};
  std::array<int, 512> bytes{};
};

constexpr Alphabet kAlphabet;

}  // namespace

std::string SpellBytes(std::string_view bytes) {
  std::string spelling;
  for (const uint8_t byte : bytes) spelling += EncodeUtf8(kAlphabet.codes[byte]);
  return spelling;
}

std::optional<std::string> UnspellBytes(std::string_view spelling) {
  std::string bytes;
  for (size_t position = 0; position < spelling.size();) {
    const auto [code, size] = CharacterAt(spelling, position);
    if (code < 0 || code >= std::ssize(kAlphabet.bytes) || kAlphabet.bytes[code] < 0) {
      return std::nullopt;
    }
    bytes += static_cast<char>(kAlphabet.bytes[code]);
    position += size;
  }
  return bytes;
}

}  // namespace ft::data
