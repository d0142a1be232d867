#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "worker/data/value/value.h"

namespace ft::data::jinja {

struct Token {
  enum class Kind : uint8_t {
    kText,
    kOutputBegin,
    kBlockBegin,
    kTagEnd,
    kName,
    kSymbol,
    kLiteral,
    kEnd
  };

  Kind kind = Kind::kEnd;
  int line = 0;
  // A name or a symbol.
  std::string word;
  // Text or a literal.
  Value value;
};

// A template's tokens, with whitespace control applied, and a cursor in them.
class Tokens {
 public:
  explicit Tokens(std::string_view source);

  const Token& Peek(size_t ahead = 0) const {
    return tokens_[std::min(position_ + ahead, tokens_.size() - 1)];
  }
  const Token& Take() {
    const Token& token = Peek();
    ++position_;
    return token;
  }
  bool At(Token::Kind kind) const { return Peek().kind == kind; }
  bool At(std::string_view word) const { return Peek().word == word; }
  // Takes the next token if it is this name or symbol.
  bool Skip(std::string_view word);
  void Expect(std::string_view word);
  std::string ExpectName();
  void ExpectTagEnd();
  [[noreturn]] void Fail(std::string_view why) const;
  [[noreturn]] void FailExpecting(std::string_view what) const;

 private:
  std::vector<Token> tokens_;
  size_t position_ = 0;
};

}  // namespace ft::data::jinja
