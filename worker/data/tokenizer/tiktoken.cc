#include "worker/data/tokenizer/tiktoken.h"

#include <openssl/evp.h>

#include <algorithm>
#include <charconv>
#include <optional>
#include <unordered_map>

#include "common/errors.h"
#include "worker/data/tokenizer/byte_level.h"
#include "worker/data/value/utf8.h"

namespace ft::data {
namespace {

struct RankedToken {
  std::string bytes;
  int32_t rank = 0;
};

std::optional<RankedToken> ParseRankLine(std::string_view line) {
  constexpr size_t kLongestLine = 4096;
  const size_t space = line.find(' ');
  if (space == 0 || space == line.npos || space % 4 != 0 || line.size() > kLongestLine) return {};
  RankedToken token{.bytes = std::string(space, '\0')};
  const auto [end, error] = std::from_chars(line.begin() + space + 1, line.end(), token.rank);
  const int size = EVP_DecodeBlock(reinterpret_cast<uint8_t*>(token.bytes.data()),
                                   reinterpret_cast<const uint8_t*>(line.data()), space);
  if (error != std::errc() || end != line.end() || size < 3) return {};
  token.bytes.resize(size - (line[space - 1] == '=') - (line[space - 2] == '='));
  return token;
}

std::vector<RankedToken> ParseRanks(std::string_view text) {
  std::vector<RankedToken> tokens;
  for (size_t begin = 0, number = 1; begin < text.size(); ++number) {
    const size_t end = std::min(text.find('\n', begin), text.size());
    const std::string_view line = TrimAscii(text.substr(begin, end - begin));
    begin = end + 1;
    if (line.empty()) continue;
    std::optional<RankedToken> token = ParseRankLine(line);
    if (!token) throw InputError("line {} is not a base64 token and its rank", number);
    tokens.push_back(std::move(*token));
  }
  std::sort(tokens.begin(), tokens.end(), [](const RankedToken& left, const RankedToken& right) {
    return left.rank < right.rank;
  });
  return tokens;
}

}  // namespace

bool LooksLikeTiktoken(std::string_view bytes) {
  return ParseRankLine(TrimAscii(bytes.substr(0, bytes.find('\n')))).has_value();
}

// tiktoken joins whichever neighbours make the lowest-ranked token. As a list of merges, that is
// every way to make each token from two others, in the order of the tokens.
Value TiktokenModel(std::string_view bytes) {
  const std::vector<RankedToken> tokens = ParseRanks(bytes);
  std::unordered_map<std::string_view, int32_t> places(tokens.size());
  Dict vocabulary;
  for (const RankedToken& token : tokens) {
    if (!places.emplace(token.bytes, vocabulary.size()).second) {
      throw InputError("the token of rank {} is there twice", token.rank);
    }
    vocabulary.emplace_back(SpellBytes(token.bytes), Value::Int(token.rank));
  }
  List merges;
  std::vector<std::pair<int32_t, int32_t>> ways;
  for (const RankedToken& token : tokens) {
    const std::string_view whole = token.bytes;
    ways.clear();
    for (size_t cut = 1; cut < whole.size(); ++cut) {
      const auto left = places.find(whole.substr(0, cut));
      const auto right = left == places.end() ? left : places.find(whole.substr(cut));
      if (right != places.end()) ways.emplace_back(left->second, right->second);
    }
    std::sort(ways.begin(), ways.end());
    for (const auto& [left, right] : ways) {
      merges.emplace_back(vocabulary[left].first.str() + ' ' + vocabulary[right].first.str());
    }
  }
  return Dict{{"type", "BPE"},
              {"ignore_merges", Value::Bool(true)},
              {"vocab", std::move(vocabulary)},
              {"merges", std::move(merges)}};
}

}  // namespace ft::data
