#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "worker/data/value/value.h"

namespace ft::data {

constexpr int64_t kMaxVocabulary = 1 << 21;
// SentencePiece's stand-in for a space.
constexpr std::string_view kSpaceMark = "\xE2\x96\x81";

// Byte-pair encoding of single words, from the `model` of a tokenizer.json.
class Bpe {
 public:
  struct Symbol {
    int32_t id;
    // The offset in the word at which it ends.
    uint32_t end;
  };

  // With `byte_level`, words are raw bytes and the vocabulary is in their printable spelling.
  Bpe(const Value& model, bool byte_level);

  // Replaces the contents of `symbols`.
  void Encode(std::string_view word, std::vector<Symbol>& symbols) const;

  // -1 if the vocabulary lacks it.
  int32_t Find(std::string_view spelling) const;
  // The text that `id` stands for.
  std::string Bytes(int32_t id) const;
  int32_t size() const { return spellings_.size(); }
  // Whether text can be cut before each run of space marks without changing its tokens.
  bool splits_at_spaces() const { return splits_at_spaces_; }

 private:
  struct Merge {
    uint64_t pair = kNoPair;
    int32_t rank = 0;
    int32_t id = 0;
  };
  static constexpr uint64_t kNoPair = ~uint64_t{0};

  void ReadMerges(const List& merges);
  // Where the pair is or would go.
  size_t SlotOf(uint64_t pair) const;
  void Split(std::string_view word, std::vector<Symbol>& symbols) const;
  void ApplyMerges(std::vector<Symbol>& symbols) const;

  bool byte_level_;
  bool ignore_merges_;
  bool fuse_unknown_;
  bool splits_at_spaces_;
  // Shared with the definition. `ids_` points into them.
  List spellings_;
  std::unordered_map<std::string_view, int32_t> ids_;
  // The byte tokens of either kind of vocabulary, and the unknown token; -1 if absent.
  std::array<int32_t, 256> byte_ids_{};
  int32_t unknown_id_ = -1;
  // An open-addressed table.
  std::vector<Merge> merges_;
};

}  // namespace ft::data
