#include "worker/data/jinja/runtime.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <ctime>

#include "common/text.h"
#include "worker/data/value/print.h"

namespace ft::data::jinja {
namespace {

Dict DictOfArguments(const Arguments& arguments) {
  Dict entries = arguments.positional() > 0 ? arguments.values[0].dict() : Dict();
  for (size_t i = 0; i < arguments.keywords.size(); ++i) {
    arguments.budget.Spend(entries.size());
    Put(entries, arguments.keywords[i], arguments.values[arguments.positional() + i]);
  }
  return arguments.budget.Made(std::move(entries)).dict();
}

Value MakeNamespace(const Arguments& arguments) {
  return Value::Object(std::make_shared<Object>(
      Object{.is_namespace = true, .attributes = DictOfArguments(arguments)}));
}

Value MakeRange(const Arguments& arguments) {
  // The limit of Jinja's sandbox.
  constexpr size_t kLongestRange = 100'000;
  const bool has_start = arguments.positional() > 1;
  const int64_t stop = arguments.Require(has_start ? 1 : 0, "stop").integer();
  const int64_t step = arguments.Get(2, "", Value::Int(1)).integer();
  if (step == 0) throw InputError("the step of a range is zero");
  List items;
  for (int64_t i = has_start ? arguments.values[0].integer() : 0; step > 0 ? i < stop : i > stop;) {
    if (items.size() == kLongestRange) throw TemplateFault("a range is longer than 100,000");
    items.push_back(Value::Int(i));
    if (__builtin_add_overflow(i, step, &i)) break;
  }
  return arguments.budget.Made(std::move(items));
}

Value FormatDate(std::string_view date, const std::string& format) {
  std::tm day{};
  if (!strptime(std::string(date).c_str(), "%Y-%m-%d", &day)) {
    throw std::invalid_argument("the job's date is not YYYY-MM-DD");
  }
  day.tm_zone = "";
  std::array<char, 1024> text{};
  return Printable({text.data(), std::strftime(text.data(), text.size(), format.c_str(), &day)},
                   "\n\t");
}

}  // namespace

Budget::Budget(int64_t input_bytes)
    : work_left_((64 << 20) + 256 * input_bytes), max_value_bytes_((4 << 20) + 32 * input_bytes) {}

void Budget::Exceed(std::string_view how) { throw TemplateFault("the template {}", how); }

const Value* Arguments::Find(size_t position, std::string_view name) const {
  if (position < positional()) return &values[position];
  const auto keyword = std::find(keywords.begin(), keywords.end(), name);
  return keyword == keywords.end() ? nullptr : &values[positional() + (keyword - keywords.begin())];
}

Value Arguments::Get(size_t position, std::string_view name, Value fallback) const {
  const Value* value = Find(position, name);
  if (value) return *value;
  return fallback;
}

const Value& Arguments::Require(size_t position, std::string_view name) const {
  const Value* value = Find(position, name);
  if (!value) throw InputError("the argument \"{}\" is missing", name);
  return *value;
}

Arguments Arguments::After(size_t count) const {
  return {values.subspan(std::min(count, positional())), keywords, budget};
}

Value MakeFunction(std::function<Value(const Arguments&)> call) {
  return Value::Object(std::make_shared<Object>(Object{.call = std::move(call)}));
}

Value GlobalFunction(std::string_view name, std::string_view date) {
  if (name == "namespace") return MakeFunction(MakeNamespace);
  if (name == "range") return MakeFunction(MakeRange);
  if (name == "dict") return MakeFunction(DictOfArguments);
  if (name == "raise_exception") {
    return MakeFunction([](const Arguments& arguments) -> Value {
      throw InputError("{}",
                       Printable(ToText(arguments.Require(0, "message")).bytes.substr(0, 300)));
    });
  }
  if (name == "strftime_now") {
    return MakeFunction([date](const Arguments& arguments) {
      arguments.budget.Spend(1024 + arguments.Require(0, "format").weight());
      return FormatDate(date, arguments.Require(0, "format").str());
    });
  }
  if (name == "cycler" || name == "joiner" || name == "lipsum" || name == "varargs" ||
      name == "kwargs") {
    throw TemplateFault("{} is not supported", name);
  }
  return {};
}

}  // namespace ft::data::jinja
