#include "worker/data/tokenizer/files.h"

#include <fmt/format.h>

#include <algorithm>

#include "common/errors.h"
#include "common/files.h"
#include "common/mapped_file.h"
#include "worker/data/tokenizer/tiktoken.h"
#include "worker/data/value/json.h"

namespace ft::data {
namespace {

constexpr std::string_view kConfigName = "tokenizer_config.json";

// An empty object if there is no such file.
Value ReadObject(const fs::path& path) {
  if (!fs::exists(path)) return Dict();
  Value object = ReadJson(path);
  if (!object.is_dict()) throw InputError("{}: expected a JSON object", path.string());
  return object;
}

std::string ModelTypeIn(const fs::path& folder) {
  const Value config = ReadObject(folder / "config.json");
  return config["model_type"].is_string() ? config["model_type"].str() : "";
}

std::vector<fs::path> FilesEndingIn(const fs::path& folder, std::string_view ending) {
  std::vector<fs::path> files;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    if (entry.path().native().ends_with(ending)) files.push_back(entry.path());
  }
  std::sort(files.begin(), files.end());
  return files;
}

fs::path VocabularyIn(const fs::path& folder) {
  if (fs::exists(folder / "tokenizer.json")) return folder / "tokenizer.json";
  for (const std::string_view ending : {".tiktoken", ".model"}) {
    for (const fs::path& file : FilesEndingIn(folder, ending)) {
      if (LooksLikeTiktoken(MappedFile(file).bytes())) return file;
    }
  }
  return {};
}

// One vocabulary can serve several models, each with a config such as qwen3.tokenizer_config.json.
fs::path ConfigOfTiktoken(const fs::path& vocabulary, const fs::path& model_folder) {
  const fs::path folder = vocabulary.parent_path();
  for (const fs::path& place : {folder, model_folder}) {
    if (fs::exists(place / kConfigName)) return place / kConfigName;
  }
  const std::vector<fs::path> configs = FilesEndingIn(folder, kConfigName);
  const std::string type = ModelTypeIn(model_folder);
  const std::string family = type.substr(0, type.find('_'));
  std::vector<fs::path> fitting = configs;
  std::erase_if(fitting, [&](const fs::path& config) {
    return configs.size() > 1 && !config.filename().native().starts_with(family);
  });
  if (fitting.size() == 1) return fitting[0];
  throw InputError(
      "{}: a tiktoken file needs its special tokens from a {} beside it or in the "
      "model's folder{}",
      vocabulary.string(), kConfigName,
      configs.empty() ? "" : "; of the several there, give one that name");
}

// These replace the config's templates. A result's folder is flat, so several go into its config.
void ReadTemplateFiles(TokenizerFiles& files, const fs::path& folder) {
  const fs::path usual = folder / "chat_template.jinja";
  const fs::path for_tools = folder / "additional_chat_templates/tool_use.jinja";
  if (!fs::exists(usual)) return;
  Value templates = ReadFile(usual);
  if (fs::exists(for_tools)) {
    templates = List{Dict{{"name", "default"}, {"template", templates}},
                     Dict{{"name", "tool_use"}, {"template", ReadFile(for_tools)}}};
    files.config_differs = true;
  } else {
    files.originals.push_back(usual);
  }
  files.config = files.config.With("chat_template", templates);
}

// AutoTokenizer goes by the config.json in the tokenizer's folder for these two families.
void SettleClass(TokenizerFiles& files, const fs::path& folder) {
  const Value named = files.config["tokenizer_class"];
  const std::string type = ModelTypeIn(folder);
  Value actual = named;
  if (type == "mistral") actual = "PreTrainedTokenizerFast";
  if (type == "qwen2" && named.is_string() && !named.str().starts_with("Qwen2Tokenizer")) {
    actual = "Qwen2Tokenizer";
  }
  if (!actual.is_string())
    actual = type.starts_with("qwen") ? "Qwen2Tokenizer" : "PreTrainedTokenizerFast";
  files.config_differs |= actual != named;
  files.config = files.config.With("tokenizer_class", actual);

  const auto fill = [&](std::string_view key, const char* token) {
    if (!files.config[key].is_defined()) files.config = files.config.With(key, token);
  };
  if (actual.str().starts_with("LlamaTokenizer")) {
    fill("bos_token", "<s>");
    fill("eos_token", "</s>");
  } else if (actual.str().starts_with("GPT2") || actual.str().starts_with("Qwen2")) {
    fill("eos_token", "<|endoftext|>");
    fill("unk_token", "<|endoftext|>");
    fill(actual.str().starts_with("GPT2") ? "bos_token" : "pad_token", "<|endoftext|>");
  }
}

}  // namespace

std::string TokenizerFiles::Token(std::string_view key) const {
  const Value& token = config[key].is_dict() ? config[key]["content"] : config[key];
  return token.is_string() ? token.str() : "";
}

Dict TokenizerFiles::NamedTokens() const {
  Dict tokens;
  for (const auto& [key, value] : config.dict()) {
    if (key.str().ends_with("_token") && !Token(key.str()).empty()) {
      tokens.emplace_back(key, Token(key.str()));
    }
  }
  return tokens;
}

TokenizerFiles FindTokenizerFiles(const fs::path& path, const fs::path& model_folder) {
  const bool is_folder = fs::is_directory(path);
  const fs::path folder = is_folder ? path : path.parent_path();
  TokenizerFiles files{.vocabulary = is_folder ? VocabularyIn(path) : path};
  if (files.vocabulary.empty()) return files;
  files.is_tiktoken = LooksLikeTiktoken(MappedFile(files.vocabulary).bytes());
  if (!files.is_tiktoken && files.vocabulary.extension() == ".model") {
    throw InputError("{}: SentencePiece models are not supported; use its tokenizer.json",
                     files.vocabulary.string());
  }

  const fs::path config =
      files.is_tiktoken ? ConfigOfTiktoken(files.vocabulary, model_folder) : folder / kConfigName;
  const fs::path config_folder = config.parent_path();
  files.config = ReadObject(config);
  files.config_differs = config.filename() != kConfigName;
  if (!files.config["added_tokens_decoder"].is_defined()) {
    const Value tokens = ReadObject(config_folder / "special_tokens_map.json");
    for (const auto& [key, token] : tokens.dict())
      files.config = files.config.With(key.str(), token);
  }
  ReadTemplateFiles(files, config_folder);
  SettleClass(files, folder);

  for (const char* name : {"tokenizer_config.json", "special_tokens_map.json"}) {
    if (fs::exists(config_folder / name)) files.originals.push_back(config_folder / name);
  }
  if (files.vocabulary.filename() == "tokenizer.json") {
    for (const char* name :
         {"tokenizer.json", "added_tokens.json", "vocab.json", "merges.txt", "tokenizer.model"}) {
      if (fs::exists(folder / name)) files.originals.push_back(folder / name);
    }
  }
  return files;
}

}  // namespace ft::data
