#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>

#include "common/files.h"

namespace ft::hub {

using Json = nlohmann::json;

// `where` names the text in errors.
Json ParseJsonText(std::string_view text, const std::string& where);

void WriteJsonFile(const fs::path& file, const Json& value);

// A value as it may stand in a message: escaped, and cut if long.
std::string Excerpt(const Json& value);

// A JSON object from outside. A wrong or missing value is an InputError that names its file and
// key. A null counts as absent, and a key without a fallback is required.
class Fields {
 public:
  Fields(Json object, std::string where);
  static Fields OfFile(const fs::path& file);

  bool Has(const std::string& key) const { return !Get(key).is_null(); }
  // Whether the value asks for something: it is not null, false, 0 or empty.
  bool IsSet(const std::string& key) const;
  const Json& Get(const std::string& key) const;

  bool Flag(const std::string& key, bool fallback = false) const;
  std::string Text(const std::string& key, std::optional<std::string> fallback = {}) const;
  int64_t Integer(const std::string& key, int64_t min, int64_t max,
                  std::optional<int64_t> fallback = {}) const;
  double Number(const std::string& key, std::optional<double> fallback = {}) const;
  double Positive(const std::string& key, std::optional<double> fallback = {}) const;
  Fields Object(const std::string& key) const;

  // Throws: the key's value is not what was `expected`.
  [[noreturn]] void Reject(const std::string& key, std::string_view expected) const;
  // Throws: the key's value is sound, but we lack what it asks for.
  [[noreturn]] void Refuse(const std::string& key, std::string_view advice) const;

  const Json& json() const { return object_; }
  const std::string& where() const { return where_; }

 private:
  Json object_;
  std::string where_;
};

}  // namespace ft::hub
