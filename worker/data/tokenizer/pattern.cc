#include "worker/data/tokenizer/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>
#include <string>

#include "common/errors.h"
#include "worker/data/value/utf8.h"

namespace ft::data {
namespace {

std::string RegexError(int code) {
  std::array<PCRE2_UCHAR, 200> message{};
  pcre2_get_error_message(code, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

std::string TranslateRegex(std::string_view source) {
  // PCRE2's own \s has U+180E too, and its \w lacks the marks.
  constexpr std::string_view kSpace = R"(\t-\r\x{85}\p{Z})";
  constexpr std::string_view kWord = R"(\p{L}\p{M}\p{N}\p{Pc})";
  std::string result;
  bool in_class = false;
  for (size_t i = 0, size = 1; i < source.size(); i += size) {
    const std::string_view rest = source.substr(i);
    size = rest[0] == '\\' ? 2 : 1;
    if (rest.starts_with("\\p{") || rest.starts_with("\\P{") || rest.starts_with("\\x{")) {
      size = std::min(rest.find('}'), rest.size() - 1) + 1;
    }
    const std::string_view item = rest.substr(0, size);
    if (item == "\\s" || item == "\\w") {
      const std::string_view set = item == "\\s" ? kSpace : kWord;
      result += in_class ? std::string(set) : fmt::format("[{}]", set);
    } else if ((item == "\\S" || item == "\\W") && !in_class) {
      result += fmt::format("[^{}]", item == "\\S" ? kSpace : kWord);
    } else if ((item.size() == 2 && std::string_view("SWhHKCQv").find(item[1]) != item.npos) ||
               (in_class ? item == "[" || rest.starts_with("&&")
                         : rest.starts_with("}+") || rest.starts_with("(*"))) {
      throw InputError("the regex syntax {} is not supported", Quoted(rest.substr(0, 2)));
    } else {
      in_class = item == "[" || (in_class && item != "]");
      result += item;
    }
  }
  return result;
}

}  // namespace

Pattern Pattern::Regex(std::string_view source) {
  return {TranslateRegex(source), PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C};
}

Pattern Pattern::Literal(std::string_view text) { return {text, PCRE2_LITERAL}; }

Pattern::Pattern(std::string_view source, unsigned options) {
  int error = 0;
  size_t offset = 0;
  code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(source.data()), source.size(),
                            options | PCRE2_UTF, &error, &offset, nullptr),
              pcre2_code_free);
  if (!code_) throw InputError("bad regex {}: {}", Quoted(source), RegexError(error));
  compiled_ = pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE) == 0;
}

std::optional<Range> Pattern::Find(std::string_view text, size_t from) const {
  if (from == text.size()) return std::nullopt;
  thread_local const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> owner(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  pcre2_match_data* match = owner.get();
  const int status = (compiled_ ? pcre2_jit_match : pcre2_match)(
      code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), from,
      PCRE2_NOTEMPTY | PCRE2_NO_UTF_CHECK, match, nullptr);
  if (status == PCRE2_ERROR_NOMATCH) return std::nullopt;
  if (status < 0) throw InputError("the tokenizer's regex gave up: {}", RegexError(status));
  const size_t* bounds = pcre2_get_ovector_pointer(match);
  return Range{bounds[0], bounds[1]};
}

}  // namespace ft::data
