#include "worker/data/tokenizer/added_tokens.h"

#include <utf8proc.h>

#include "common/errors.h"
#include "worker/data/value/utf8.h"

namespace ft::data {
namespace {

bool IsWordCharacter(int32_t code) {
  const std::string_view category = utf8proc_category_string(code);
  return category[0] == 'L' || category[0] == 'M' || category == "Nd" || category == "Nl" ||
         category == "Pc" || code == 0x200C || code == 0x200D;
}

bool TouchesWord(std::string_view text, Range range) {
  return (range.begin > 0 && IsWordCharacter(CharacterBefore(text, range.begin).code)) ||
         (range.end < text.size() && IsWordCharacter(CharacterAt(text, range.end).code));
}

}  // namespace

void AddedTokenMatcher::Add(std::string_view text, const AddedToken& token) {
  constexpr size_t kLongest = 1024;
  if (text.size() > kLongest) {
    throw InputError("the added token {} is longer than {} bytes", Quoted(text), kLongest);
  }
  if (text.empty()) return;
  starts_[static_cast<uint8_t>(text[0])] = true;
  int64_t node = 0;
  for (const uint8_t byte : text) {
    const auto [edge, added] = edges_.emplace(node * 256 + byte, token_of_node_.size());
    if (added) token_of_node_.push_back(-1);
    node = edge->second;
  }
  token_of_node_[node] = tokens_.size();
  tokens_.push_back(token);
}

std::optional<AddedTokenMatcher::Match> AddedTokenMatcher::Find(std::string_view text,
                                                                size_t from) const {
  if (tokens_.empty()) return std::nullopt;
  for (size_t begin = from; begin < text.size(); ++begin) {
    if (!starts_[static_cast<uint8_t>(text[begin])]) continue;
    const AddedToken* token = nullptr;
    Range content{begin, begin};
    for (size_t end = begin, node = 0; end < text.size();) {
      const auto edge = edges_.find(node * 256 + static_cast<uint8_t>(text[end++]));
      if (edge == edges_.end()) break;
      node = edge->second;
      if (token_of_node_[node] < 0) continue;
      token = &tokens_[token_of_node_[node]];
      content.end = end;
    }
    if (!token) continue;
    if (token->single_word && TouchesWord(text, content)) {
      begin = content.end - 1;
      continue;
    }
    return Match{token->id,
                 content,
                 {token->lstrip ? from + SkipSpacesBack(text.substr(from), begin - from) : begin,
                  token->rstrip ? SkipSpaces(text, content.end) : content.end}};
  }
  return std::nullopt;
}

}  // namespace ft::data
