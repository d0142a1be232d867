#include "worker/hub/json_file.h"

#include <utility>

#include "common/errors.h"
#include "common/mapped_file.h"
#include "common/text.h"

namespace ft::hub {
namespace {

// The safetensors format's own limit on a header.
constexpr size_t kMaxJsonBytes = 100'000'000;
constexpr int kMaxJsonDepth = 64;

// Copying and printing a value recurse, so its depth is bounded before it is built.
bool NestsTooDeeply(std::string_view text) {
  int depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size() && depth <= kMaxJsonDepth; ++i) {
    const char c = text[i];
    if (c == '"') in_string = !in_string;
    if (in_string) {
      i += c == '\\';
    } else {
      depth += (c == '[' || c == '{') - (c == ']' || c == '}');
    }
  }
  return depth > kMaxJsonDepth;
}

}  // namespace

Json ParseJsonText(std::string_view text, const std::string& where) {
  if (text.size() > kMaxJsonBytes) {
    throw InputError("{}: more than {} of JSON", where, FormatBytes(kMaxJsonBytes));
  }
  if (NestsTooDeeply(text)) {
    throw InputError("{}: JSON nested more than {} levels deep", where, kMaxJsonDepth);
  }
  try {
    return Json::parse(text);
  } catch (const Json::exception& error) {
    // The library's message starts with its error code and may end with raw input.
    std::string_view reason = error.what();
    reason.remove_prefix(reason.find("] ") + 2);
    throw InputError("{}: not valid JSON: {}", where, reason.substr(0, reason.find("; last read")));
  }
}

void WriteJsonFile(const fs::path& file, const Json& value) {
  WriteFileAtomically(file, value.dump(2) + "\n");
}

std::string Excerpt(const Json& value) {
  constexpr size_t kLongest = 100;
  const std::string text =
      value.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
  return text.size() <= kLongest ? text : text.substr(0, kLongest) + "...";
}

Fields::Fields(Json object, std::string where) : where_(std::move(where)) {
  if (!object.is_object()) {
    throw InputError("{}: expected a JSON object, found {}", where_, Excerpt(object));
  }
  object_ = std::move(object);
}

Fields Fields::OfFile(const fs::path& file) {
  return {ParseJsonText(MappedFile(file).bytes(), file.string()), file.string()};
}

const Json& Fields::Get(const std::string& key) const {
  static const Json kNull;
  const auto found = object_.find(key);
  return found == object_.end() ? kNull : *found;
}

bool Fields::IsSet(const std::string& key) const {
  const Json& value = Get(key);
  if (value.is_string()) return !value.get_ref<const std::string&>().empty();
  return !value.empty() && value != false && value != 0;
}

bool Fields::Flag(const std::string& key, bool fallback) const {
  if (!Has(key)) return fallback;
  if (!Get(key).is_boolean()) Reject(key, "true or false");
  return Get(key).get<bool>();
}

std::string Fields::Text(const std::string& key, std::optional<std::string> fallback) const {
  if (!Has(key) && fallback) return *std::move(fallback);
  if (!Get(key).is_string()) Reject(key, "a string");
  return Get(key).get<std::string>();
}

int64_t Fields::Integer(const std::string& key, int64_t min, int64_t max,
                        std::optional<int64_t> fallback) const {
  if (!Has(key) && fallback) return *fallback;
  const Json& value = Get(key);
  const bool whole =
      value.is_number_unsigned() ? value.get<uint64_t>() <= INT64_MAX : value.is_number_integer();
  if (!whole || value.get<int64_t>() < min || value.get<int64_t>() > max) {
    Reject(key, fmt::format("a whole number from {} to {}", min, max));
  }
  return value.get<int64_t>();
}

double Fields::Number(const std::string& key, std::optional<double> fallback) const {
  if (!Has(key) && fallback) return *fallback;
  if (!Get(key).is_number() || Get(key) < 0) Reject(key, "a number, 0 or more");
  return Get(key).get<double>();
}

double Fields::Positive(const std::string& key, std::optional<double> fallback) const {
  if (!Has(key) && fallback) return *fallback;
  if (!Get(key).is_number() || Get(key) <= 0) Reject(key, "a number above 0");
  return Get(key).get<double>();
}

Fields Fields::Object(const std::string& key) const {
  if (!Get(key).is_object()) Reject(key, "an object");
  return {Get(key), fmt::format("{}: in {}", where_, Excerpt(key))};
}

void Fields::Reject(const std::string& key, std::string_view expected) const {
  throw InputError("{}: {} is {}; expected {}", where_, Excerpt(key),
                   Has(key) ? Excerpt(Get(key)) : "missing", expected);
}

void Fields::Refuse(const std::string& key, std::string_view advice) const {
  throw InputError("{}: {}: {} is not supported; {}", where_, Excerpt(key), Excerpt(Get(key)),
                   advice);
}

}  // namespace ft::hub
