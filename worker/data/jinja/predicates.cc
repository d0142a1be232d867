#include <map>

#include "worker/data/jinja/strings.h"
#include "worker/data/value/print.h"
#include "worker/data/value/utf8.h"

namespace ft::data::jinja {
namespace {

using Predicate = bool (*)(const Value& subject, const Arguments& arguments);

template <Operator kOp>
bool Holds(const Value& subject, const Arguments& arguments) {
  return Apply(kOp, subject, arguments.Require(0, "other"), arguments.budget).truthy();
}

template <Value::Kind kKind>
bool IsKind(const Value& subject, const Arguments& /*arguments*/) {
  return subject.kind() == kKind;
}

// Jinja's undefined value has a length and items too.
bool IsSequence(const Value& subject, const Arguments& /*arguments*/) {
  return subject.is_list() || subject.is_string() || subject.is_dict() || !subject.is_defined();
}

bool Leaves(const Value& subject, const Value& divisor, int64_t rest, Budget& budget) {
  return Apply(Operator::kModulo, subject, divisor, budget) == Value::Int(rest);
}

template <Case kCase, Case kOther>
bool IsInCase(const Value& subject, const Arguments& arguments) {
  arguments.budget.Spend(8 * subject.weight());
  const Text text = ToText(subject);
  return ChangeCase(text, kCase).bytes == text.bytes &&
         ChangeCase(text, kOther).bytes != text.bytes;
}

const std::map<std::string_view, Predicate>& Predicates() {
  using Kind = Value::Kind;
  using A = const Arguments&;
  static const std::map<std::string_view, Predicate> predicates = {
      {"defined", [](const Value& v, A) { return v.is_defined(); }},
      {"undefined", IsKind<Kind::kUndefined>},
      {"none", IsKind<Kind::kNull>},
      {"boolean", IsKind<Kind::kBool>},
      {"integer", [](const Value& v, A) { return v.is_int() || v.kind() == Kind::kDigits; }},
      {"float", IsKind<Kind::kFloat>},
      {"string", IsKind<Kind::kString>},
      {"mapping", IsKind<Kind::kDict>},
      {"number", [](const Value& v, A) { return v.is_number() || v.kind() == Kind::kDigits; }},
      {"true", [](const Value& v, A) { return v.is_bool() && v.truthy(); }},
      {"false", [](const Value& v, A) { return v.is_bool() && !v.truthy(); }},
      {"sequence", IsSequence},
      {"iterable", [](const Value& v, A a) { return IsSequence(v, a) || v.is_generator(); }},
      {"callable",
       [](const Value& v, A) { return !v.is_defined() || (v.object() && ObjectOf(v)->call); }},
      {"odd", [](const Value& v, A a) { return Leaves(v, Value::Int(2), 1, a.budget); }},
      {"even", [](const Value& v, A a) { return Leaves(v, Value::Int(2), 0, a.budget); }},
      {"divisibleby",
       [](const Value& v, A a) { return Leaves(v, a.Require(0, "num"), 0, a.budget); }},
      {"lower", IsInCase<Case::kLower, Case::kUpper>},
      {"upper", IsInCase<Case::kUpper, Case::kLower>},
      {"sameas",
       [](const Value& v, A a) {
         return Holds<Operator::kEqual>(v, a) && v.kind() == a.Require(0, "other").kind();
       }},
      {"in", Holds<Operator::kIn>},
      {"eq", Holds<Operator::kEqual>},
      {"==", Holds<Operator::kEqual>},
      {"equalto", Holds<Operator::kEqual>},
      {"ne", Holds<Operator::kNotEqual>},
      {"!=", Holds<Operator::kNotEqual>},
      {"lt", Holds<Operator::kLess>},
      {"<", Holds<Operator::kLess>},
      {"lessthan", Holds<Operator::kLess>},
      {"le", Holds<Operator::kLessOrEqual>},
      {"<=", Holds<Operator::kLessOrEqual>},
      {"gt", Holds<Operator::kGreater>},
      {">", Holds<Operator::kGreater>},
      {"greaterthan", Holds<Operator::kGreater>},
      {"ge", Holds<Operator::kGreaterOrEqual>},
      {">=", Holds<Operator::kGreaterOrEqual>},
  };
  return predicates;
}

}  // namespace

bool ApplyTest(std::string_view name, const Value& subject, const Arguments& arguments) {
  const auto predicate = Predicates().find(name);
  if (predicate == Predicates().end())
    throw TemplateFault("the test {} is not supported", Quoted(name));
  return predicate->second(subject, arguments);
}

}  // namespace ft::data::jinja
