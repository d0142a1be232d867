#include <fmt/format.h>

#include <charconv>
#include <cmath>
#include <map>
#include <optional>

#include "worker/data/jinja/strings.h"
#include "worker/data/value/print.h"
#include "worker/data/value/utf8.h"

namespace ft::data::jinja {
namespace {

Value AsString(const Value& value) { return value.is_string() ? value : Value(ToText(value)); }

template <Case kCase>
Value CaseFilter(const Value& subject, const Arguments& /*arguments*/) {
  return ChangeCase(AsString(subject).text(), kCase);
}

// A number of spaces, or the text itself.
std::string Indentation(const Value& width, Budget& budget) {
  if (width.is_string()) return width.str();
  budget.Allow(width.number());
  budget.Spend(std::max<int64_t>(width.integer(), 0));
  return std::string(std::max<int64_t>(width.integer(), 0), ' ');  // NOLINT: braces would list two
}

// transformers' own, which is json.dumps.
Value JsonFilter(const Value& subject, const Arguments& arguments) {
  JsonStyle style{.ensure_ascii = arguments.Get(0, "ensure_ascii").truthy(),
                  .sort_keys = arguments.Get(3, "sort_keys").truthy(),
                  .max_bytes = static_cast<size_t>(arguments.budget.max_value_bytes())};
  if (const Value indent = arguments.Get(1, "indent"); !indent.is_null()) {
    style.indent = Indentation(indent, arguments.budget);
    style.item_separator = std::string(",");
  }
  if (const Value separators = arguments.Get(2, "separators"); !separators.is_null()) {
    if (separators.list().size() != 2) throw InputError("separators must be a pair");
    style.item_separator = separators.list()[0].str();
    style.key_separator = separators.list()[1].str();
  }
  return ToJson(subject, style);
}

Value IndentFilter(const Value& subject, const Arguments& arguments) {
  const std::string indent =
      Indentation(arguments.Get(0, "width", Value::Int(4)), arguments.budget);
  Text text = subject.text();
  text.Append("\n");
  const List lines = SplitLines(text, arguments.budget);
  Text out;
  for (const Value& line : lines) {
    const bool first = &line == lines.data();
    if (!first) out.Append("\n");
    if (first ? arguments.Get(1, "first").truthy()
              : line.truthy() || arguments.Get(2, "blank").truthy()) {
      out.Append(indent);
    }
    out.Append(line.text());
    arguments.budget.Allow(static_cast<double>(out.bytes.size()));
  }
  return out;
}

std::optional<double> ToNumber(const Value& value) {
  if (value.is_number()) return value.number();
  if (!value.is_defined()) throw InputError("expected a number, found nothing");
  if (!value.is_string()) return std::nullopt;
  std::string_view text = StripView(value.str(), Side::kBoth);
  if (text.starts_with('+')) text.remove_prefix(1);
  double number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && end == text.end() ? std::optional(number) : std::nullopt;
}

Value IntFilter(const Value& subject, const Arguments& arguments) {
  if (arguments.Find(1, "base")) throw TemplateFault("int with a base is not supported");
  if (subject.is_integral()) return Value::Int(subject.integer());
  const std::optional<double> number = ToNumber(subject);
  if (!number || !std::isfinite(*number)) return arguments.Get(0, "default", Value::Int(0));
  if (std::abs(*number) >= 0x1p53) throw TemplateFault("int of so large a number is not supported");
  return Value::Int(static_cast<int64_t>(*number));
}

Value FloatFilter(const Value& subject, const Arguments& arguments) {
  const std::optional<double> number = ToNumber(subject);
  return number ? Value::Float(*number) : arguments.Get(0, "default", Value::Float(0));
}

Value RoundFilter(const Value& subject, const Arguments& arguments) {
  const int64_t digits = arguments.Get(0, "precision", Value::Int(0)).integer();
  const Value method = arguments.Get(1, "method", "common");
  if (digits < 0 || digits > 20)
    throw TemplateFault("rounding to {} digits is not supported", digits);
  if (method.Is("common")) {
    if (subject.is_integral()) return Value::Int(subject.integer());
    return Value::Float(*ToNumber(fmt::format("{:.{}f}", subject.number(), digits)));
  }
  const double scale = std::pow(10.0, static_cast<double>(digits));
  const double scaled = subject.number() * scale;
  return Value::Float((method.Is("ceil") ? std::ceil(scaled) : std::floor(scaled)) / scale + 0.0);
}

Value LengthOf(const Value& subject, Budget& budget) {
  if (subject.is_list()) return Value::Int(subject.list().size());
  if (subject.is_dict()) return Value::Int(subject.dict().size());
  if (!subject.is_defined()) return Value::Int(0);
  if (!subject.is_string()) throw InputError("{} has no length", subject.KindName());
  budget.Spend(subject.weight());
  return Value::Int(CountCharacters(subject.str()));
}

Filter FindScalarFilter(std::string_view name) {
  using A = const Arguments&;
  static const std::map<std::string_view, Filter> filters = {
      {"string", [](const Value& v, A) { return AsString(v); }},
      {"trim",
       [](const Value& v, A a) -> Value {
         return Strip(AsString(v).text(), Side::kBoth, a.Get(0, "chars"), a.budget);
       }},
      {"replace",
       [](const Value& v, A a) -> Value {
         const Value count = a.Get(2, "count");
         return Replace(AsString(v).text(), AsString(a.Require(0, "old")),
                        ToText(a.Require(1, "new")), count.is_null() ? -1 : count.integer(),
                        a.budget);
       }},
      {"safe",
       [](const Value& v, A) -> Value {
         Text text = ToText(v);
         text.markup = true;
         return text;
       }},
      {"escape", [](const Value& v, A) -> Value { return ToMarkup(v); }},
      {"format",
       [](const Value& v, A a) -> Value { return FormatPercent(ToText(v), a.values, a.budget); }},
      {"abs",
       [](const Value& v, A a) {
         if (!v.is_integral()) return Value::Float(std::abs(v.number()));
         return Apply(Operator::kMultiply, v, Value::Int(v.integer() < 0 ? -1 : 1), a.budget);
       }},
      {"lower", CaseFilter<Case::kLower>},
      {"upper", CaseFilter<Case::kUpper>},
      {"capitalize", CaseFilter<Case::kCapitalized>},
      {"title", CaseFilter<Case::kTitleFilter>},
      {"tojson", JsonFilter},
      {"indent", IndentFilter},
      {"int", IntFilter},
      {"float", FloatFilter},
      {"round", RoundFilter},
  };
  const auto filter = filters.find(name == "e" ? "escape" : name);
  return filter == filters.end() ? nullptr : filter->second;
}

}  // namespace

Value ApplyFilter(std::string_view name, const Value& subject, const Arguments& arguments) {
  // These two cost the same however large the subject is.
  if (name == "length" || name == "count") return LengthOf(subject, arguments.budget);
  if (name == "default" || name == "d") {
    const bool missing =
        arguments.Get(1, "boolean").truthy() ? !subject.truthy() : !subject.is_defined();
    return missing ? arguments.Get(0, "default_value", "") : subject;
  }
  Filter filter = FindScalarFilter(name);
  if (!filter) filter = FindListFilter(name);
  if (!filter) throw TemplateFault("the filter {} is not supported", Quoted(name));
  arguments.budget.Spend(subject.weight());
  return arguments.budget.Made(filter(subject, arguments));
}

}  // namespace ft::data::jinja
