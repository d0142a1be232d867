#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "worker/data/jinja/node.h"
#include "worker/data/jinja/template.h"
#include "worker/data/value/value.h"

// What the interpreter and the built-in operations share.

namespace ft::data::jinja {

// Bounds one rendering. Work is counted in bytes touched, and a step counts as a few.
class Budget {
 public:
  explicit Budget(int64_t input_bytes);

  void Spend(int64_t work) {
    work_left_ -= work;
    if (work_left_ < 0) Exceed("takes too many steps");
  }
  // Call it before making a value of this size, if that can far exceed its inputs'.
  void Allow(double bytes) const {
    if (bytes > static_cast<double>(max_value_bytes_)) Exceed("makes too large a value");
  }
  // Pays for a value that has just been made.
  Value Made(Value value) {
    Allow(static_cast<double>(value.weight()));
    Spend(value.weight());
    return value;
  }
  int64_t max_value_bytes() const { return max_value_bytes_; }

 private:
  [[noreturn]] static void Exceed(std::string_view how);

  int64_t work_left_;
  int64_t max_value_bytes_;
};

// A call's arguments, after the subject if it has one.
struct Arguments {
  size_t positional() const { return values.size() - keywords.size(); }
  // Null if it was given neither by position nor by name.
  const Value* Find(size_t position, std::string_view name) const;
  Value Get(size_t position, std::string_view name, Value fallback = Value::Null()) const;
  const Value& Require(size_t position, std::string_view name) const;
  // Those after the first `count` positional ones.
  Arguments After(size_t count) const;

  std::span<const Value> values;
  // The names of the last values.
  std::span<const std::string> keywords;
  Budget& budget;
};

// What a Value of kind kObject holds.
struct Object {
  std::function<Value(const Arguments&)> call;
  // A namespace's.
  bool is_namespace = false;
  Dict attributes;
  // A loop's.
  Value items;
  int64_t index = 0;
};

inline Object* ObjectOf(const Value& value) { return static_cast<Object*>(value.object()); }
Value MakeFunction(std::function<Value(const Arguments&)> call);

// `range`, `namespace` and the like. Undefined for other names.
Value GlobalFunction(std::string_view name, std::string_view date);

// operators.cc
Value Apply(Operator op, const Value& left, const Value& right, Budget& budget);
bool Less(const Value& left, const Value& right);
Value Attribute(const Value& owner, std::string_view name, Budget& budget);
Value Subscript(const Value& owner, const Value& key, Budget& budget);
Value Slice(const Value& owner, const Value& start, const Value& stop, const Value& step,
            Budget& budget);
// What a loop over `value` visits, as a list.
Value Iterate(const Value& value, Budget& budget);

// methods.cc. Undefined if `owner` has no such method.
Value BindMethod(const Value& owner, std::string_view name);
Value ItemsOf(const Value& dict);

using Filter = Value (*)(const Value& subject, const Arguments& arguments);
// filters.cc and list_filters.cc
Value ApplyFilter(std::string_view name, const Value& subject, const Arguments& arguments);
Filter FindListFilter(std::string_view name);

// predicates.cc
bool ApplyTest(std::string_view name, const Value& subject, const Arguments& arguments);

}  // namespace ft::data::jinja
