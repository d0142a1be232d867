#include "worker/data/jinja/strings.h"

#include <utf8proc.h>

#include <algorithm>
#include <charconv>
#include <cstring>

#include "worker/data/value/print.h"
#include "worker/data/value/utf8.h"

namespace ft::data::jinja {
namespace {

bool IsPythonSpace(int32_t code) { return IsSpace(code) || (code >= 0x1C && code <= 0x1F); }

bool IsLineBreak(int32_t code) {
  return (code >= '\n' && code <= '\r') || (code >= 0x1C && code <= 0x1E) || code == 0x85 ||
         code == 0x2028 || code == 0x2029;
}

Text PartOf(const Text& text, std::string_view part) {
  const size_t begin = part.data() - text.bytes.data();
  return text.Slice(begin, begin + part.size());
}

void AddPart(List& parts, Text part, Budget& budget) {
  budget.Allow(static_cast<double>(parts.size() * sizeof(Value)));
  parts.push_back(budget.Made(std::move(part)));
}

List SplitAtSpaces(const Text& text, int64_t limit, Budget& budget) {
  List parts;
  for (std::string_view rest = text.bytes; !(rest = StripView(rest, Side::kLeft)).empty();) {
    size_t end = std::ssize(parts) == limit ? rest.size() : 0;
    while (end < rest.size() && !IsPythonSpace(CharacterAt(rest, end).code)) {
      end += CharacterAt(rest, end).size;
    }
    AddPart(parts, PartOf(text, rest.substr(0, end)), budget);
    rest.remove_prefix(end);
  }
  return parts;
}

void AppendWithin(Text& out, const Value& value, Budget& budget) {
  Print(value, out);
  budget.Allow(static_cast<double>(out.bytes.size()));
}

}  // namespace

std::string_view StripView(std::string_view text, Side side, const Value& set) {
  const auto strips = [&](size_t position, Character character) {
    if (set.is_null()) return IsPythonSpace(character.code);
    return Search(set.str(), text.substr(position, character.size)) != text.npos;
  };
  while (side != Side::kRight && !text.empty()) {
    const Character first = CharacterAt(text, 0);
    if (!strips(0, first)) break;
    text.remove_prefix(first.size);
  }
  while (side != Side::kLeft && !text.empty()) {
    const Character last = CharacterBefore(text, text.size());
    if (!strips(text.size() - last.size, last)) break;
    text.remove_suffix(last.size);
  }
  return text;
}

Text Strip(const Text& text, Side side, const Value& set, Budget& budget) {
  budget.Spend(set.weight() / 64 * text.bytes.size());
  Text stripped = PartOf(text, StripView(text.bytes, side, set));
  stripped.markup = text.markup;
  return stripped;
}

size_t Search(std::string_view text, std::string_view part, size_t from) {
  if (from > text.size()) return text.npos;
  const void* found = memmem(text.data() + from, text.size() - from, part.data(), part.size());
  return found ? static_cast<const char*>(found) - text.data() : text.npos;
}

int64_t CountCharacters(std::string_view text) {
  return text.size() - std::count_if(text.begin(), text.end(), IsContinuationByte);
}

List Characters(const Text& text, Budget& budget) {
  List characters;
  for (size_t begin = 0, end = 0; begin < text.bytes.size(); begin = end) {
    end = begin + CharacterAt(text.bytes, begin).size;
    AddPart(characters, text.Slice(begin, end), budget);
  }
  return characters;
}

List Split(const Text& text, const Value& separator, int64_t limit, Budget& budget) {
  if (separator.is_null()) return SplitAtSpaces(text, limit, budget);
  if (separator.str().empty()) throw InputError("the separator is empty");
  List parts;
  for (size_t begin = 0;;) {
    const size_t end =
        std::ssize(parts) == limit ? std::string::npos : Search(text.bytes, separator.str(), begin);
    AddPart(parts, text.Slice(begin, end), budget);
    if (end == std::string::npos) return parts;
    begin = end + separator.str().size();
  }
}

List SplitLines(const Text& text, Budget& budget) {
  const std::string_view bytes = text.bytes;
  List lines;
  size_t begin = 0;
  for (size_t position = 0; position < bytes.size();) {
    const auto [code, size] = CharacterAt(bytes, position);
    const size_t next = position + (bytes.substr(position).starts_with("\r\n") ? 2 : size);
    if (IsLineBreak(code)) AddPart(lines, text.Slice(std::exchange(begin, next), position), budget);
    position = next;
  }
  if (begin < bytes.size()) AddPart(lines, text.Slice(begin, bytes.size()), budget);
  return lines;
}

Text Join(const List& items, const Text& separator, Budget& budget) {
  Text joined;
  for (const Value& item : items) {
    if (&item != items.data()) joined.Append(separator);
    AppendWithin(joined, item, budget);
  }
  return joined;
}

Text Replace(const Text& text, const Value& from, const Text& to, int64_t limit, Budget& budget) {
  const std::string& part = from.str();
  Text out;
  size_t copied = 0;
  for (size_t at = 0; limit != 0 && (at = Search(text.bytes, part, at)) != part.npos;
       limit -= limit > 0) {
    out.Append(text, copied, at);
    // A literal that stands in for part of a message is part of that message.
    if (to.runs.empty()) {
      out.AppendFor(to.bytes, text, at);
    } else {
      out.Append(to);
    }
    budget.Allow(static_cast<double>(out.bytes.size()));
    copied = at + part.size();
    at = !part.empty() ? copied
                       : at + (at < text.bytes.size() ? CharacterAt(text.bytes, at).size : 1);
  }
  out.Append(text, copied);
  return out;
}

Text ChangeCase(const Text& text, Case target) {
  Text out;
  bool starts_word = true;
  for (size_t position = 0; position < text.bytes.size();) {
    const auto [code, size] = CharacterAt(text.bytes, position);
    const bool raises = target == Case::kUpper || (target != Case::kLower && starts_word);
    const bool in_capitals = target == Case::kUpper || target == Case::kTitleFilter;
    const std::string changed = !raises        ? EncodeUtf8(utf8proc_tolower(code))
                                : code == 0xDF ? (in_capitals ? "SS" : "Ss")
                                               : EncodeUtf8(utf8proc_toupper(code));
    out.AppendFor(changed, text, position);
    position += size;
    const bool cased = utf8proc_tolower(code) != code || utf8proc_toupper(code) != code;
    const bool opens =
        IsPythonSpace(code) || (code < 0x80 && code > 0 && std::strchr("-([{<", code));
    starts_word =
        (target == Case::kTitleMethod && !cased) || (target == Case::kTitleFilter && opens);
  }
  return out;
}

Text ToMarkup(const Value& value) {
  if (value.is_string() && value.text().markup) return value.text();
  const Text text = ToText(value);
  Text out{.markup = true};
  constexpr std::string_view kEntities[] = {"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
  for (size_t i = 0; i < text.bytes.size(); ++i) {
    const size_t entity = std::string_view("&<>'\"").find(text.bytes[i]);
    out.AppendFor(
        entity == std::string::npos ? std::string_view(&text.bytes[i], 1) : kEntities[entity], text,
        i);
  }
  return out;
}

Text FormatPercent(const Text& format, std::span<const Value> values, Budget& budget) {
  Text out;
  size_t copied = 0;
  for (size_t at = 0; (at = format.bytes.find('%', at)) != std::string::npos; copied = at += 2) {
    const char letter = format.bytes[at + 1];
    out.Append(format, copied, letter == '%' ? at + 1 : at);
    if (letter == '%') continue;
    if (values.empty()) throw InputError("the format has more fields than values");
    if (letter != 's' && (letter != 'd' || !values[0].is_int())) {
      throw TemplateFault("the format {} is not supported", Quoted(format.bytes));
    }
    AppendWithin(out, values[0], budget);
    values = values.subspan(1);
  }
  if (!values.empty()) throw InputError("the format has fewer fields than values");
  out.Append(format, copied);
  return out;
}

Text FormatBraces(const Text& format, const Arguments& arguments) {
  const std::string& bytes = format.bytes;
  Text out;
  size_t copied = 0;
  for (size_t at = 0, next = 0; (at = bytes.find_first_of("{}", copied)) != bytes.npos;) {
    const bool doubled = bytes[at + 1] == bytes[at];
    out.Append(format, copied, at + doubled);
    const size_t close = doubled ? at + 1 : bytes.find_first_of("}:!.[", at + 1);
    if (!doubled && (bytes[at] == '}' || close == bytes.npos || bytes[close] != '}')) {
      throw TemplateFault("the format {} is not supported", Quoted(bytes));
    }
    copied = close + 1;
    if (doubled) continue;
    const std::string_view field = std::string_view(bytes).substr(at + 1, close - at - 1);
    size_t position = field.empty() ? next++ : bytes.npos;
    std::from_chars(field.begin(), field.end(), position);
    arguments.budget.Spend(arguments.keywords.size());
    AppendWithin(out, arguments.Require(position, field), arguments.budget);
  }
  out.Append(format, copied);
  return out;
}

}  // namespace ft::data::jinja
