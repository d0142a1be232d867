// transformers does not take a tokenizer.json as it is: the config adds tokens, and some classes
// replace the normaliser and pre-tokenizer with their own. A result will be used through
// transformers, so training follows it.

#include <algorithm>
#include <map>
#include <set>

#include "common/errors.h"
#include "common/mapped_file.h"
#include "worker/data/tokenizer/bpe.h"
#include "worker/data/tokenizer/files.h"
#include "worker/data/tokenizer/tiktoken.h"
#include "worker/data/value/json.h"

namespace ft::data {
namespace {

Value ByteLevel(bool add_prefix_space, bool use_regex) {
  return Dict{{"type", "ByteLevel"},
              {"add_prefix_space", Value::Bool(add_prefix_space)},
              {"trim_offsets", Value::Bool(true)},
              {"use_regex", Value::Bool(use_regex)}};
}

// Llama 3 and Qwen differ only in how many digits stay together.
Value SplitThenBytes(std::string_view digits, bool add_prefix_space) {
  const std::string regex = fmt::format(
      R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{}| ?[^\s\p{{L}}\p{{N}}]+)"
      R"([\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)",
      digits);
  const Value split = Dict{{"type", "Split"},
                           {"pattern", Dict{{"Regex", regex}}},
                           {"behavior", "Isolated"},
                           {"invert", Value::Bool(false)}};
  return Dict{{"type", "Sequence"},
              {"pretokenizers", List{split, ByteLevel(add_prefix_space, false)}}};
}

Value WithPipeline(const Value& definition, const Value& normalizer, const Value& pre_tokenizer) {
  return definition.With("normalizer", normalizer)
      .With("pre_tokenizer", pre_tokenizer)
      .With("model", definition["model"].With("ignore_merges", Value::Bool(false)));
}

Value ApplyClass(const Value& definition, const Value& config) {
  const std::string& name = config["tokenizer_class"].str();
  const Value& prefix_space = config["add_prefix_space"];
  if (name.starts_with("Qwen2Tokenizer")) {
    return WithPipeline(definition, Dict{{"type", "NFC"}},
                        SplitThenBytes("", prefix_space.truthy()));
  }
  if (name.starts_with("GPT2Tokenizer") || name.starts_with("CodeGenTokenizer")) {
    return WithPipeline(definition, Value::Null(), ByteLevel(prefix_space.truthy(), true));
  }
  // Some byte-level models name this class by mistake.
  if (name.starts_with("LlamaTokenizer") && definition["model"]["byte_fallback"].truthy()) {
    const char* scheme = prefix_space == Value::Bool(false) ? "never"
                         : config["legacy"].truthy()        ? "always"
                                                            : "first";
    return WithPipeline(definition, Value::Null(),
                        Dict{{"type", "Metaspace"},
                             {"replacement", kSpaceMark},
                             {"prepend_scheme", scheme},
                             {"split", Value::Bool(false)}});
  }
  return definition;
}

// `token` is its content, or an object with that and some flags.
Value AddedTokenEntry(const Value& token, int64_t id) {
  const bool special = !token["special"].is_bool() || token["special"].truthy();
  Dict entry = {{"id", Value::Int(id)}, {"content", token.is_dict() ? token["content"] : token}};
  for (const char* flag : {"single_word", "lstrip", "rstrip", "normalized"}) {
    entry.emplace_back(flag, Value::Bool(token[flag].truthy()));
  }
  entry.emplace_back("special", Value::Bool(special));
  return entry;
}

std::map<int64_t, Value> NumberedTokens(const Value& config) {
  std::map<int64_t, Value> tokens;
  if (config["added_tokens_decoder"].absent()) return tokens;
  for (const auto& [key, token] : config["added_tokens_decoder"].dict()) {
    const int64_t id = ParseJson(key.str()).integer();
    if (id < 0 || id >= kMaxVocabulary) throw InputError("the added token {} is out of range", id);
    tokens[id] = token;
  }
  return tokens;
}

Value WithConfigTokens(const Value& definition, const TokenizerFiles& files) {
  List tokens = definition["added_tokens"].absent() ? List() : definition["added_tokens"].list();
  int64_t next_id =
      definition["model"]["vocab"].is_dict() ? definition["model"]["vocab"].dict().size() : 0;
  for (const auto& [id, token] : NumberedTokens(files.config)) {
    // Ids follow from the order, so a tiktoken file's gaps need filling.
    for (; files.is_tiktoken && next_id < id; ++next_id) {
      tokens.push_back(AddedTokenEntry(fmt::format("<|reserved_token_{}|>", next_id), next_id));
    }
    tokens.push_back(AddedTokenEntry(token, id));
    next_id = std::max(next_id, id + 1);
  }

  std::set<std::string> contents;
  for (const Value& token : tokens) contents.insert(token["content"].str());
  const auto add = [&](const Value& token) {
    const Value entry = AddedTokenEntry(token, next_id);
    if (!contents.insert(entry["content"].str()).second) return;
    tokens.push_back(entry);
    ++next_id;
  };
  for (const char* key : {"bos_token", "eos_token", "unk_token", "sep_token", "pad_token",
                          "cls_token", "mask_token"}) {
    if (!files.Token(key).empty()) add(files.config[key]);
  }
  for (const auto& [key, token] : files.NamedTokens()) add(token);
  for (const char* key : {"additional_special_tokens", "extra_special_tokens"}) {
    if (!files.config[key].is_list()) continue;
    for (const Value& token : files.config[key].list()) add(token);
  }
  return definition.With("added_tokens", std::move(tokens));
}

Definition WithoutBrokenMerges(const Value& definition) {
  const Value& model = definition["model"];
  if (!model["merges"].is_list()) return {definition};
  List merges = model["merges"].list();
  const int64_t dropped = std::erase_if(merges, [](const Value& merge) {
    return merge.is_string() && std::count(merge.str().begin(), merge.str().end(), ' ') > 1;
  });
  return {definition.With("model", model.With("merges", std::move(merges))), dropped};
}

Value BosProcessor(const Value& definition, const std::string& bos) {
  const List& added = definition["added_tokens"].list();
  const Value& id = definition["model"]["vocab"][bos].is_defined()
                        ? definition["model"]["vocab"][bos]
                        : (*std::find_if(added.begin(), added.end(), [&](const Value& token) {
                            return token["content"].Is(bos);
                          }))["id"];
  const auto item = [](const char* kind, std::string_view name, int type) -> Value {
    return Dict{{kind, Dict{{"id", name}, {"type_id", Value::Int(type)}}}};
  };
  const Value token = Dict{{"id", bos}, {"ids", List{id}}, {"tokens", List{bos}}};
  return Dict{{"type", "TemplateProcessing"},
              {"single", List{item("SpecialToken", bos, 0), item("Sequence", "A", 0)}},
              {"pair", List{item("SpecialToken", bos, 0), item("Sequence", "A", 0),
                            item("SpecialToken", bos, 1), item("Sequence", "B", 1)}},
              {"special_tokens", Dict{{bos, token}}}};
}

}  // namespace

Definition ReadDefinition(const TokenizerFiles& files) {
  const MappedFile file(files.vocabulary);
  if (files.config["split_special_tokens"].truthy()) {
    throw InputError("split_special_tokens is not supported");
  }
  Value definition = files.is_tiktoken ? Dict{{"version", "1.0"},
                                              {"pre_tokenizer", SplitThenBytes("{1,3}", false)},
                                              {"decoder", ByteLevel(false, true)},
                                              {"model", TiktokenModel(file.bytes())}}
                                       : ParseJson(file.bytes());
  if (!definition["model"].is_dict())
    throw InputError("neither a tokenizer.json nor tiktoken ranks");
  definition = WithConfigTokens(ApplyClass(definition, files.config), files);
  const std::string bos = files.Token("bos_token");
  if (files.is_tiktoken && !bos.empty() && files.config["add_bos_token"] != Value::Bool(false)) {
    definition = definition.With("post_processor", BosProcessor(definition, bos));
  }
  return WithoutBrokenMerges(definition);
}

}  // namespace ft::data
