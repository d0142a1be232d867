#include <algorithm>
#include <map>

#include "worker/data/jinja/strings.h"

namespace ft::data::jinja {
namespace {

using MethodTable = std::map<std::string_view, Filter>;

template <Side kSide>
Value StripMethod(const Value& self, const Arguments& arguments) {
  return Strip(self.text(), kSide, arguments.Get(0, ""), arguments.budget);
}

template <Case kCase>
Value CaseMethod(const Value& self, const Arguments& /*arguments*/) {
  return ChangeCase(self.text(), kCase);
}

void RefuseBounds(const Arguments& arguments) {
  if (arguments.values.size() > 1) throw TemplateFault("start and end arguments are not supported");
}

template <Side kSide>
Value HasAffix(const Value& self, const Arguments& arguments) {
  RefuseBounds(arguments);
  const Value& affixes = arguments.Require(0, "prefix");
  const auto has = [&](const Value& affix) {
    return kSide == Side::kLeft ? self.str().starts_with(affix.str())
                                : self.str().ends_with(affix.str());
  };
  if (affixes.kind() != Value::Kind::kTuple) return Value::Bool(has(affixes));
  return Value::Bool(std::any_of(affixes.list().begin(), affixes.list().end(), has));
}

template <Side kSide>
Value RemoveAffix(const Value& self, const Arguments& arguments) {
  const size_t size =
      HasAffix<kSide>(self, arguments).truthy() ? arguments.values[0].str().size() : 0;
  return kSide == Side::kLeft ? self.text().Slice(size, std::string::npos)
                              : self.text().Slice(0, self.str().size() - size);
}

// The last place before `end` that `part` fits in, or npos.
size_t SearchBack(std::string_view text, std::string_view part, size_t end, Budget& budget) {
  const size_t at = text.substr(0, end).rfind(part);
  budget.Spend((end - (at == text.npos ? 0 : at)) * (1 + part.size() / 64));
  return at;
}

template <Side kSide>
Value FindMethod(const Value& self, const Arguments& arguments) {
  RefuseBounds(arguments);
  const std::string_view text = self.str();
  const std::string& part = arguments.Require(0, "sub").str();
  const size_t at = kSide == Side::kLeft ? Search(text, part)
                                         : SearchBack(text, part, text.size(), arguments.budget);
  return Value::Int(at == text.npos ? -1 : CountCharacters(text.substr(0, at)));
}

Value SplitMethod(const Value& self, const Arguments& arguments) {
  return Split(self.text(), arguments.Get(0, "sep"),
               arguments.Get(1, "maxsplit", Value::Int(-1)).integer(), arguments.budget);
}

Value SplitBack(const Value& self, const Arguments& arguments) {
  if (arguments.Get(0, "sep").absent())
    throw TemplateFault("rsplit without a separator is not supported");
  const std::string separator = arguments.Get(0, "sep").str();
  const int64_t limit = arguments.Get(1, "maxsplit", Value::Int(-1)).integer();
  List parts;
  size_t end = self.str().size();
  while (std::ssize(parts) != limit) {
    const size_t at = SearchBack(self.str(), separator, end, arguments.budget);
    if (at == separator.npos) break;
    parts.push_back(arguments.budget.Made(self.text().Slice(at + separator.size(), end)));
    end = at;
  }
  parts.emplace_back(self.text().Slice(0, end));
  return List(parts.rbegin(), parts.rend());
}

Value JoinMethod(const Value& self, const Arguments& arguments) {
  const Value items = Iterate(arguments.Require(0, "iterable"), arguments.budget);
  for (const Value& item : items.list()) {
    if (!item.is_string()) throw InputError("cannot join {}", item.KindName());
  }
  return Join(items.list(), self.text(), arguments.budget);
}

const MethodTable& StringMethods() {
  static const MethodTable methods = {
      {"strip", StripMethod<Side::kBoth>},
      {"lstrip", StripMethod<Side::kLeft>},
      {"rstrip", StripMethod<Side::kRight>},
      {"lower", CaseMethod<Case::kLower>},
      {"upper", CaseMethod<Case::kUpper>},
      {"capitalize", CaseMethod<Case::kCapitalized>},
      {"title", CaseMethod<Case::kTitleMethod>},
      {"startswith", HasAffix<Side::kLeft>},
      {"endswith", HasAffix<Side::kRight>},
      {"removeprefix", RemoveAffix<Side::kLeft>},
      {"removesuffix", RemoveAffix<Side::kRight>},
      {"find", FindMethod<Side::kLeft>},
      {"rfind", FindMethod<Side::kRight>},
      {"split", SplitMethod},
      {"rsplit", SplitBack},
      {"join", JoinMethod},
      {"splitlines",
       [](const Value& self, const Arguments& arguments) -> Value {
         if (arguments.Get(0, "keepends").truthy())
           throw TemplateFault("keepends is not supported");
         return SplitLines(self.text(), arguments.budget);
       }},
      {"count",
       [](const Value& self, const Arguments& arguments) {
         RefuseBounds(arguments);
         const Value& part = arguments.Require(0, "sub");
         if (part.str().empty()) return Value::Int(CountCharacters(self.str()) + 1);
         return Value::Int(Split(self.text(), part, -1, arguments.budget).size() - 1);
       }},
      {"replace",
       [](const Value& self, const Arguments& arguments) -> Value {
         return Replace(self.text(), arguments.Require(0, "old"),
                        arguments.Require(1, "new").text(),
                        arguments.Get(2, "count", Value::Int(-1)).integer(), arguments.budget);
       }},
      {"format",
       [](const Value& self, const Arguments& arguments) -> Value {
         return FormatBraces(self.text(), arguments);
       }},
  };
  return methods;
}

template <size_t kHalf>
Value HalfOfEntries(const Value& self, const Arguments& /*arguments*/) {
  List items;
  for (const auto& entry : self.dict()) items.push_back(std::get<kHalf>(entry));
  return items;
}

Value GetMethod(const Value& self, const Arguments& arguments) {
  const Value& wanted = arguments.Require(0, "key");
  for (const auto& [key, value] : self.dict()) {
    if (key == wanted) return value;
  }
  return arguments.Get(1, "");
}

const MethodTable& DictMethods() {
  static const MethodTable methods = {
      {"get", GetMethod},
      {"keys", HalfOfEntries<0>},
      {"values", HalfOfEntries<1>},
      {"items", [](const Value& self, const Arguments&) { return ItemsOf(self); }},
      {"copy", [](const Value& self, const Arguments&) { return self; }},
  };
  return methods;
}

const MethodTable& ListMethods() {
  static const MethodTable methods = {
      {"count",
       [](const Value& self, const Arguments& arguments) {
         return Value::Int(
             std::count(self.list().begin(), self.list().end(), arguments.Require(0, "value")));
       }},
      {"index",
       [](const Value& self, const Arguments& arguments) {
         RefuseBounds(arguments);
         const auto found =
             std::find(self.list().begin(), self.list().end(), arguments.Require(0, "value"));
         if (found == self.list().end()) throw InputError("the value is not in the list");
         return Value::Int(found - self.list().begin());
       }},
  };
  return methods;
}

}  // namespace

Value ItemsOf(const Value& dict) {
  List items;
  for (const auto& [key, value] : dict.dict()) items.push_back(Value::Tuple({key, value}));
  return items;
}

Value BindMethod(const Value& owner, std::string_view name) {
  if (!owner.is_string() && !owner.is_dict() && !owner.is_list()) return {};
  const MethodTable& methods = owner.is_string() ? StringMethods()
                               : owner.is_dict() ? DictMethods()
                                                 : ListMethods();
  const auto method = methods.find(name);
  if (method == methods.end()) return {};
  return MakeFunction([owner, call = method->second](const Arguments& arguments) {
    arguments.budget.Spend(owner.weight());
    return arguments.budget.Made(call(owner, arguments));
  });
}

}  // namespace ft::data::jinja
