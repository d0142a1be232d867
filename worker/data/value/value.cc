#include "worker/data/value/value.h"

#include <algorithm>
#include <array>
#include <bit>

#include "common/errors.h"

namespace ft::data {
namespace {

auto FirstRunEndingAfter(const Text& text, size_t position) {
  return std::partition_point(text.runs.begin(), text.runs.end(),
                              [&](const Text::Run& run) { return run.end <= position; });
}

void AddRun(std::vector<Text::Run>& runs, Text::Run run) {
  if (run.begin == run.end) return;
  if (!runs.empty() && runs.back().end == run.begin && runs.back().origin == run.origin) {
    runs.back().end = run.end;
  } else {
    runs.push_back(run);
  }
}

bool SameEntries(const Dict& left, const Dict& right) {
  if (left.size() != right.size()) return false;
  for (size_t i = 0; i < left.size(); ++i) {
    const auto same_key = [&](const auto& entry) { return entry.first == left[i].first; };
    const auto match =
        same_key(right[i]) ? right.begin() + i : std::find_if(right.begin(), right.end(), same_key);
    if (match == right.end() || match->second != left[i].second) return false;
  }
  return true;
}

}  // namespace

void Text::Append(std::string_view more, int origin) {
  AddRun(runs, {bytes.size(), bytes.size() + more.size(), origin});
  bytes += more;
}

void Text::Append(const Text& other, size_t begin, size_t end) {
  end = std::min(end, other.bytes.size());
  if (begin >= end) return;
  for (auto run = FirstRunEndingAfter(other, begin); run != other.runs.end() && run->begin < end;
       ++run) {
    AddRun(runs, {bytes.size() + std::max(run->begin, begin) - begin,
                  bytes.size() + std::min(run->end, end) - begin, run->origin});
  }
  bytes.append(other.bytes, begin, end - begin);
}

void Text::AppendFor(std::string_view more, const Text& other, size_t position) {
  const auto run = FirstRunEndingAfter(other, position);
  if (run != other.runs.end() && run->begin <= position) {
    Append(more, run->origin);
  } else {
    Append(more);
  }
}

Text Text::Slice(size_t begin, size_t end) const {
  Text slice;
  slice.Append(*this, begin, end);
  return slice;
}

Value Value::Float(double value) { return {Kind::kFloat, std::bit_cast<int64_t>(value)}; }

Value Value::Digits(std::string digits) {
  Value value(std::move(digits));
  value.kind_ = Kind::kDigits;
  return value;
}

Value Value::Tuple(List items) {
  Value value(std::move(items));
  value.kind_ = Kind::kTuple;
  return value;
}

Value Value::Generator(List items) {
  Value value(std::move(items));
  value.kind_ = Kind::kGenerator;
  return value;
}

Value Value::Object(std::shared_ptr<void> object) {
  Value value(Kind::kObject, 0);
  value.data_ = std::move(object);
  return value;
}

Value::Value(Text text)
    : kind_(Kind::kString),
      bits_(text.bytes.size() + text.runs.size() * sizeof(Text::Run)),
      data_(std::make_shared<Text>(std::move(text))) {}

Value::Value(List items) : kind_(Kind::kList) {
  for (const Value& item : items) Contain(item);
  data_ = std::make_shared<List>(std::move(items));
}

Value::Value(Dict entries) : kind_(Kind::kDict) {
  for (const auto& [key, value] : entries) {
    Contain(key);
    Contain(value);
  }
  data_ = std::make_shared<Dict>(std::move(entries));
}

void Value::Contain(const Value& part) {
  if (part.depth_ >= kMaxDepth) throw InputError("nested more than {} levels deep", kMaxDepth);
  if (part.object()) throw InputError("a list or dict cannot hold {}", part.KindName());
  depth_ = std::max<int>(depth_, part.depth_ + 1);
  bits_ += part.weight();
}

void Value::ThrowExpected(std::string_view what) const {
  throw InputError("expected {}, found {}", what, KindName());
}

int64_t Value::integer() const {
  if (!is_integral()) ThrowExpected("an integer");
  return bits_;
}

double Value::number() const {
  if (!is_number()) ThrowExpected("a number");
  return is_integral() ? static_cast<double>(bits_) : std::bit_cast<double>(bits_);
}

const Text& Value::text() const {
  if (!is_string() && kind_ != Kind::kDigits) ThrowExpected("a string");
  return *static_cast<const Text*>(data_.get());
}

const List& Value::list() const {
  if (!is_list() && !is_generator()) ThrowExpected("a list");
  return *static_cast<const List*>(data_.get());
}

const Dict& Value::dict() const {
  if (!is_dict()) ThrowExpected("an object");
  return *static_cast<const Dict*>(data_.get());
}

const Value& Value::operator[](std::string_view key) const {
  static const Value undefined;
  if (!is_dict()) return undefined;
  for (const auto& [name, value] : dict()) {
    if (name.Is(key)) return value;
  }
  return undefined;
}

Value Value::With(std::string_view key, Value value) const {
  Dict entries = dict();
  if (value.is_defined()) {
    Put(entries, key, std::move(value));
  } else {
    std::erase_if(entries, [&](const auto& entry) { return entry.first.Is(key); });
  }
  return entries;
}

Value Value::From(int origin) const {
  if (is_string()) {
    Text text;
    text.Append(str(), origin);
    return text;
  }
  if (is_list()) {
    List items = list();
    for (Value& item : items) item = item.From(origin);
    return items;
  }
  if (!is_dict()) return *this;
  Dict entries = dict();
  for (auto& [key, value] : entries) {
    key = key.From(origin);
    value = value.From(origin);
  }
  return entries;
}

bool Value::truthy() const {
  if (is_number()) return number() != 0;
  if (is_string()) return !str().empty();
  if (is_list()) return !list().empty();
  if (is_dict()) return !dict().empty();
  return data_ != nullptr;
}

int64_t Value::weight() const { return sizeof(Value) + (data_ ? bits_ : 0); }

std::string_view Value::KindName() const {
  constexpr std::array kNames = {
      "nothing",  "null",   "a boolean", "an integer",  "a number",  "a huge integer",
      "a string", "a list", "a tuple",   "a generator", "an object", "a function or namespace"};
  return kNames[static_cast<int>(kind_)];
}

bool Value::operator==(const Value& other) const {
  if (is_integral() && other.is_integral()) return bits_ == other.bits_;
  if (is_number() && other.is_number()) return number() == other.number();
  if (kind_ != other.kind_) return false;
  if (data_ == other.data_) return true;
  if (is_list()) return list() == other.list();
  if (is_dict()) return SameEntries(dict(), other.dict());
  return (is_string() || kind_ == Kind::kDigits) && str() == other.str();
}

void Put(Dict& dict, Value key, Value value) {
  for (auto& entry : dict) {
    if (entry.first == key) {
      entry.second = std::move(value);
      return;
    }
  }
  dict.emplace_back(std::move(key), std::move(value));
}

}  // namespace ft::data
