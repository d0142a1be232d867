#include "worker/data/value/print.h"

#include <fmt/format.h>
#include <utf8proc.h>

#include <algorithm>
#include <cmath>

#include "common/errors.h"
#include "worker/data/value/utf8.h"

namespace ft::data {
namespace {

// fmt and Python both write the shortest digits, and both turn to exponents at 1e-4 and 1e16.
std::string FloatText(double number) {
  std::string text = fmt::format("{}", number);
  if (text.find_first_not_of("-0123456789") == std::string::npos) text += ".0";
  return text;
}

// `escape` returns what stands for a character, or nothing if it stands for itself.
template <typename Escape>
void AppendQuoted(const Text& text, std::string_view quote, Escape escape, Text& out) {
  out.Append(quote);
  size_t copied = 0;
  for (size_t position = 0; position < text.bytes.size();) {
    const auto [code, size] = CharacterAt(text.bytes, position);
    if (const std::string escaped = escape(code); !escaped.empty()) {
      out.Append(text, copied, position);
      out.AppendFor(escaped, text, position);
      copied = position + size;
    }
    position += size;
  }
  out.Append(text, copied);
  out.Append(quote);
}

std::string JsonEscape(int32_t code, bool ensure_ascii) {
  if (code >= 0x20 && code != '"' && code != '\\' && (code < 0x7F || !ensure_ascii)) return {};
  constexpr std::string_view kShort = "\"\\\n\r\t\b\f";
  if (const size_t index = kShort.find(code); code < 0x80 && index != kShort.npos) {
    return {'\\', "\"\\nrtbf"[index]};
  }
  if (code <= 0xFFFF) return fmt::format("\\u{:04x}", code & 0xFFFF);
  return fmt::format("\\u{:04x}\\u{:04x}", 0xD7C0 + (code >> 10), 0xDC00 + (code & 0x3FF));
}

std::string ReprEscape(int32_t code, char quote) {
  if (code == quote || code == '\\') return {'\\', static_cast<char>(code)};
  if (code == '\n') return "\\n";
  if (code == '\r') return "\\r";
  if (code == '\t') return "\\t";
  const char group = utf8proc_category_string(code)[0];
  if (code == ' ' || (group != 'C' && group != 'Z')) return {};
  if (code <= 0xFF) return fmt::format("\\x{:02x}", code & 0xFF);
  return code <= 0xFFFF ? fmt::format("\\u{:04x}", code) : fmt::format("\\U{:08x}", code);
}

class JsonPrinter {
 public:
  JsonPrinter(const JsonStyle& style, Text& out) : style_(style), out_(out) {}

  void Write(const Value& value, int depth) {
    if (value.is_string()) {
      AppendQuoted(
          value.text(), "\"", [&](int32_t code) { return JsonEscape(code, style_.ensure_ascii); },
          out_);
    } else if (value.is_list()) {
      WriteItems("[", value.list(), "]", depth, [&](const Value& item) { Write(item, depth + 1); });
    } else if (value.is_dict()) {
      WriteDict(value.dict(), depth);
    } else {
      out_.Append(Scalar(value));
    }
  }

 private:
  static std::string Scalar(const Value& value) {
    if (value.is_null()) return "null";
    if (value.is_bool()) return value.truthy() ? "true" : "false";
    if (value.kind() == Value::Kind::kFloat && !std::isfinite(value.number())) {
      return std::isnan(value.number()) ? "NaN" : value.number() > 0 ? "Infinity" : "-Infinity";
    }
    if (value.is_number() || value.kind() == Value::Kind::kDigits) return ToText(value).bytes;
    throw InputError("{} cannot be written as JSON",
                     value.is_defined() ? value.KindName() : "an undefined value");
  }

  void WriteDict(Dict entries, int depth) {
    if (style_.sort_keys) {
      std::sort(entries.begin(), entries.end(), [](const auto& left, const auto& right) {
        return left.first.is_string() ? left.first.str() < right.first.str()
                                      : left.first.integer() < right.first.integer();
      });
    }
    WriteItems("{", entries, "}", depth, [&](const auto& entry) {
      Write(entry.first.is_string() ? entry.first : Value(Scalar(entry.first)), depth + 1);
      out_.Append(style_.key_separator);
      Write(entry.second, depth + 1);
    });
  }

  template <typename Items, typename WriteItem>
  void WriteItems(std::string_view open, const Items& items, std::string_view close, int depth,
                  WriteItem write) {
    out_.Append(open);
    for (const auto& item : items) {
      if (&item != items.data()) out_.Append(style_.item_separator);
      BreakLine(depth + 1);
      write(item);
      CheckSize();
    }
    if (!items.empty()) BreakLine(depth);
    out_.Append(close);
  }

  void BreakLine(int depth) {
    if (!style_.indent) return;
    out_.Append("\n");
    for (int level = 0; level < depth; ++level) {
      out_.Append(*style_.indent);
      CheckSize();
    }
  }

  void CheckSize() const {
    if (out_.bytes.size() > style_.max_bytes) throw InputError("the JSON grows too long");
  }

  const JsonStyle& style_;
  Text& out_;
};

void PrintRepr(const Value& value, Text& out) {
  if (!value.is_defined()) return out.Append("Undefined");
  if (!value.is_string()) return Print(value, out);
  const std::string& bytes = value.str();
  const bool has_single = bytes.find('\'') != bytes.npos;
  const char* quote = has_single && bytes.find('"') == bytes.npos ? "\"" : "'";
  AppendQuoted(value.text(), quote, [&](int32_t code) { return ReprEscape(code, *quote); }, out);
}

}  // namespace

Text ToJson(const Value& value, const JsonStyle& style) {
  Text out;
  JsonPrinter(style, out).Write(value, 0);
  return out;
}

void Print(const Value& value, Text& out) {
  using Kind = Value::Kind;
  switch (value.kind()) {
    case Kind::kUndefined:
      return;
    case Kind::kNull:
      return out.Append("None");
    case Kind::kBool:
      return out.Append(value.truthy() ? "True" : "False");
    case Kind::kInt:
      return out.Append(std::to_string(value.integer()));
    case Kind::kFloat:
      return out.Append(FloatText(value.number()));
    case Kind::kDigits:
    case Kind::kString:
      return out.Append(value.text());
    case Kind::kList:
    case Kind::kTuple:
      out.Append(value.kind() == Kind::kList ? "[" : "(");
      for (const Value& item : value.list()) {
        if (&item != value.list().data()) out.Append(", ");
        PrintRepr(item, out);
      }
      return out.Append(value.kind() == Kind::kList ? "]" : value.list().size() == 1 ? ",)" : ")");
    case Kind::kDict:
      out.Append("{");
      for (const auto& entry : value.dict()) {
        if (&entry != value.dict().data()) out.Append(", ");
        PrintRepr(entry.first, out);
        out.Append(": ");
        PrintRepr(entry.second, out);
      }
      return out.Append("}");
    case Kind::kGenerator:
    case Kind::kObject:
      throw InputError("{} cannot be printed", value.KindName());
  }
}

Text ToText(const Value& value) {
  Text out;
  Print(value, out);
  return out;
}

}  // namespace ft::data
