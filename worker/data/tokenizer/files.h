#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "worker/data/value/value.h"

namespace ft::data {

// The files of a tokenizer, with the small ones read.
struct TokenizerFiles {
  // The text of a token that the config names, such as "eos_token". Empty if it names none.
  std::string Token(std::string_view key) const;
  // Those tokens by their keys, as templates see them.
  Dict NamedTokens() const;

  // A tokenizer.json or a tiktoken file. Empty if the folder has neither.
  std::filesystem::path vocabulary;
  bool is_tiktoken = false;
  // tokenizer_config.json, with what special_tokens_map.json and template files add. Its
  // `tokenizer_class` is the class that transformers would pick.
  Value config = Dict();
  // Whether `config` must be written out for a result to load as these files do.
  bool config_differs = false;
  // The files that belong in a result, the vocabulary too unless it is tiktoken's.
  std::vector<std::filesystem::path> originals;
};

// `path` is a folder, a tokenizer.json or a tiktoken file. The last has no added tokens of its own,
// so without a config beside it, it takes the one in `model_folder`.
TokenizerFiles FindTokenizerFiles(const std::filesystem::path& path,
                                  const std::filesystem::path& model_folder);

// The tokenizer that transformers builds from some files.
struct Definition {
  // In the form of a tokenizer.json.
  Value json;
  // Merges in the file that are not two tokens, and that tokenizers would refuse it for. They
  // come of no-break spaces that an editor turned into spaces, and no text can reach them.
  int64_t dropped_merges = 0;
};

Definition ReadDefinition(const TokenizerFiles& files);

}  // namespace ft::data
