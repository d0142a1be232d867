#pragma once

#include <memory>
#include <optional>
#include <string_view>

struct pcre2_real_code_8;

namespace ft::data {

struct Range {
  size_t begin = 0;
  size_t end = 0;
};

// A regular expression of a tokenizer.json. Those are written for Oniguruma and run here on PCRE2;
// syntax on which the two disagree is translated or refused. Any thread may use it.
class Pattern {
 public:
  static Pattern Regex(std::string_view source);
  static Pattern Literal(std::string_view text);

  // The first non-empty match at or after `from`. `text` must be valid UTF-8.
  std::optional<Range> Find(std::string_view text, size_t from) const;

 private:
  Pattern(std::string_view source, unsigned options);

  std::shared_ptr<pcre2_real_code_8> code_;
  bool compiled_ = false;
};

}  // namespace ft::data
