#include "worker/data/jinja/lexer.h"

#include <algorithm>
#include <cctype>
#include <charconv>

#include "worker/data/jinja/strings.h"
#include "worker/data/jinja/template.h"
#include "worker/data/value/utf8.h"

namespace ft::data::jinja {
namespace {

constexpr size_t kMaxSourceBytes = 1 << 20;

bool IsDigit(char byte) { return byte >= '0' && byte <= '9'; }
bool IsNameByte(char byte) { return std::isalnum(static_cast<uint8_t>(byte)) != 0 || byte == '_'; }

// Every line end becomes "\n", and the last one is dropped.
std::string NormalizeLines(std::string_view source) {
  std::string text;
  for (size_t i = 0; i < source.size(); ++i) {
    if (!source.substr(i).starts_with("\r\n")) text += source[i] == '\r' ? '\n' : source[i];
  }
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(NormalizeLines(source)), rest_(source_) {}

  std::vector<Token> Run() {
    while (!rest_.empty()) {
      const size_t tag = FindTag();
      TakeText(tag);
      if (rest_.empty()) break;
      const char kind = rest_[1];
      Advance(At(2) == '-' || At(2) == '+' ? 3 : 2);
      if (kind == '#') {
        SkipComment();
      } else if (kind == '%' && StripView(rest_, Side::kLeft).starts_with("raw")) {
        TakeRaw();
      } else {
        Add(kind == '{' ? Token::Kind::kOutputBegin : Token::Kind::kBlockBegin);
        TakeTag(kind == '{' ? "}}" : "%}");
      }
    }
    Add(Token::Kind::kEnd);
    return std::move(tokens_);
  }

 private:
  char At(size_t i) const { return i < rest_.size() ? rest_[i] : '\0'; }
  void Advance(size_t bytes) {
    bytes = std::min(bytes, rest_.size());
    line_ += std::count(rest_.begin(), rest_.begin() + bytes, '\n');
    rest_.remove_prefix(bytes);
  }
  void SkipSpace() { Advance(rest_.size() - StripView(rest_, Side::kLeft).size()); }
  void Add(Token::Kind kind, std::string_view word = {}, Value value = {}) {
    tokens_.push_back({kind, line_, std::string(word), std::move(value)});
  }
  [[noreturn]] void Fail(std::string_view why) const {
    throw TemplateFault("line {}: {}", line_, why);
  }

  size_t FindTag() const {
    for (size_t i = 0; (i = rest_.find('{', i)) != rest_.npos; ++i) {
      if (At(i + 1) == '{' || At(i + 1) == '%' || At(i + 1) == '#') return i;
    }
    return rest_.size();
  }

  // The text before the tag at `tag`, less what "-" or lstrip_blocks removes.
  void TakeText(size_t tag) {
    std::string_view text = rest_.substr(0, tag);
    if (At(tag + 2) == '-') {
      text = StripView(text, Side::kRight);
    } else if (tag < rest_.size() && At(tag + 1) != '{' && At(tag + 2) != '+') {
      const size_t line = text.rfind('\n') + 1;
      const bool starts_line =
          line > 0 || rest_.data() == source_.data() || rest_.data()[-1] == '\n';
      if (starts_line && StripView(text.substr(line), Side::kLeft).empty())
        text = text.substr(0, line);
    }
    if (!text.empty()) Add(Token::Kind::kText, {}, text);
    Advance(tag);
  }

  // Takes the end of a tag, with what "-" or trim_blocks removes after it.
  bool TakeEnd(std::string_view end) {
    const char sign = At(0) == '-' || (At(0) == '+' && end != "}}") ? At(0) : '\0';
    if (!rest_.substr(sign ? 1 : 0).starts_with(end)) return false;
    Advance(end.size() + (sign ? 1 : 0));
    if (sign == '-') SkipSpace();
    if (!sign && end != "}}" && At(0) == '\n') Advance(1);
    return true;
  }

  void SkipComment() {
    const size_t end = rest_.find("#}");
    if (end == rest_.npos) Fail("a comment is never closed");
    Advance(end > 0 && (At(end - 1) == '-' || At(end - 1) == '+') ? end - 1 : end);
    TakeEnd("#}");
  }

  void TakeRaw() {
    SkipSpace();
    Advance(3);
    SkipSpace();
    if (rest_.starts_with("%}")) {
      Advance(2);
    } else if (!TakeEnd("%}")) {
      Fail("expected \"%}\" after raw");
    }
    for (size_t tag = 0; (tag = rest_.find("{%", tag)) != rest_.npos; ++tag) {
      const size_t name = tag + (At(tag + 2) == '-' || At(tag + 2) == '+' ? 3 : 2);
      const std::string_view inside = StripView(rest_.substr(name), Side::kLeft);
      if (!inside.starts_with("endraw")) continue;
      TakeText(tag);
      Advance(rest_.size() - inside.size() + 6);
      SkipSpace();
      if (!TakeEnd("%}")) Fail("expected \"%}\" after endraw");
      return;
    }
    Fail("raw is never closed");
  }

  void TakeTag(std::string_view end) {
    for (int64_t open_brackets = 0;;) {
      SkipSpace();
      if (rest_.empty()) Fail("a tag is never closed");
      if (open_brackets == 0 && TakeEnd(end)) return Add(Token::Kind::kTagEnd);
      if (At(0) == '"' || At(0) == '\'') {
        TakeString();
      } else if (IsDigit(At(0))) {
        TakeNumber();
      } else if (IsNameByte(At(0))) {
        TakeWord(Token::Kind::kName,
                 std::find_if_not(rest_.begin(), rest_.end(), IsNameByte) - rest_.begin());
      } else {
        open_brackets += At(0) == '(' || At(0) == '[' || At(0) == '{';
        open_brackets -= At(0) == ')' || At(0) == ']' || At(0) == '}';
        TakeSymbol();
      }
    }
  }

  void TakeWord(Token::Kind kind, size_t size) {
    Add(kind, rest_.substr(0, size));
    Advance(size);
  }

  void TakeSymbol() {
    for (const std::string_view pair : {"==", "!=", "<=", ">=", "//", "**"}) {
      if (rest_.starts_with(pair)) return TakeWord(Token::Kind::kSymbol, 2);
    }
    if (std::string_view("+-*/%~[](){}<>=.:|,").find(At(0)) == rest_.npos) {
      Fail("unexpected " + Quoted(rest_.substr(0, CharacterAt(rest_, 0).size)));
    }
    TakeWord(Token::Kind::kSymbol, 1);
  }

  void TakeNumber() {
    size_t size = 0;
    const auto take_digits = [&](size_t from) {
      if (!IsDigit(At(from))) return false;
      for (size = from; IsDigit(At(size)) || (At(size) == '_' && IsDigit(At(size + 1)));) ++size;
      return true;
    };
    take_digits(0);
    const size_t whole = size;
    // In `pairs.0.1` the digits are subscripts.
    if (!tokens_.back().word.ends_with('.')) {
      if (At(size) == '.') take_digits(size + 1);
      if (At(size) == 'e' || At(size) == 'E') {
        take_digits(size + (At(size + 1) == '-' || At(size + 1) == '+' ? 2 : 1));
      }
    }
    std::string digits(rest_.substr(0, size));
    std::erase(digits, '_');
    int64_t integer = 0;
    double real = 0;
    const char* end = digits.data() + digits.size();
    const auto result = size == whole ? std::from_chars(digits.data(), end, integer)
                                      : std::from_chars(digits.data(), end, real);
    if (result.ec != std::errc()) Fail("a number is out of range");
    Add(Token::Kind::kLiteral, {}, size == whole ? Value::Int(integer) : Value::Float(real));
    Advance(size);
  }

  void TakeString() {
    const char quote = At(0);
    std::string text;
    for (Advance(1); At(0) != quote;) {
      if (rest_.empty()) Fail("a string is never closed");
      const char byte = At(0);
      Advance(1);
      text += byte == '\\' ? TakeEscape() : std::string(1, byte);
    }
    Advance(1);
    Add(Token::Kind::kLiteral, {}, std::move(text));
  }

  // What follows a backslash, as Python reads it.
  std::string TakeEscape() {
    const char letter = At(0);
    if (const size_t i = std::string_view("ntrabfv\\'\"\n").find(letter); i != rest_.npos) {
      Advance(1);
      return letter == '\n' ? "" : std::string(1, "\n\t\r\a\b\f\v\\'\""[i]);
    }
    if (letter == 'N') Fail("\\N escapes are not supported");
    const bool octal = letter >= '0' && letter <= '7';
    const size_t width = octal ? 3 : letter == 'x' ? 2 : letter == 'u' ? 4 : letter == 'U' ? 8 : 0;
    if (width == 0) return "\\";
    if (!octal) Advance(1);
    const std::string_view digits = rest_.substr(0, width);
    uint32_t code = 0;
    const size_t read =
        std::from_chars(digits.begin(), digits.end(), code, octal ? 8 : 16).ptr - digits.begin();
    if ((!octal && read != width) || code > 0x10FFFF || (code >= 0xD800 && code < 0xE000)) {
      Fail("a string has a bad escape");
    }
    Advance(read);
    return EncodeUtf8(code);
  }

  std::string source_;
  std::string_view rest_;
  int line_ = 1;
  std::vector<Token> tokens_;
};

}  // namespace

Tokens::Tokens(std::string_view source) {
  if (source.size() > kMaxSourceBytes) throw TemplateFault("it is longer than the limit of 1 MiB");
  if (FindInvalidUtf8(source) != source.npos) throw TemplateFault("it is not UTF-8");
  tokens_ = Lexer(source).Run();
}

bool Tokens::Skip(std::string_view word) {
  if (!At(word)) return false;
  ++position_;
  return true;
}

void Tokens::Expect(std::string_view word) {
  if (!Skip(word)) FailExpecting(Quoted(word));
}

std::string Tokens::ExpectName() {
  if (!At(Token::Kind::kName)) FailExpecting("a name");
  return Take().word;
}

void Tokens::ExpectTagEnd() {
  if (!At(Token::Kind::kTagEnd)) FailExpecting("the end of the tag");
  ++position_;
}

void Tokens::Fail(std::string_view why) const {
  throw TemplateFault("line {}: {}", Peek().line, why);
}

void Tokens::FailExpecting(std::string_view what) const {
  Fail(fmt::format("expected {}, found {}", what,
                   At(Token::Kind::kEnd)      ? "the end of the template"
                   : At(Token::Kind::kTagEnd) ? "the end of the tag"
                   : Peek().word.empty()      ? "a literal"
                                              : Quoted(Peek().word)));
}

}  // namespace ft::data::jinja
