#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "worker/data/value/value.h"

namespace ft::data::jinja {

enum class Operator : uint8_t {
  kAdd,
  kSubtract,
  kJoin,
  kMultiply,
  kDivide,
  kFloorDivide,
  kModulo,
  kPower,
  kEqual,
  kNotEqual,
  kLess,
  kLessOrEqual,
  kGreater,
  kGreaterOrEqual,
  kIn,
  kNotIn,
};

// A template's syntax tree. The comments list each kind's children.
struct Node {
  enum class Kind : uint8_t {
    // Expressions.
    kLiteral,
    kName,
    kList,         // items
    kTuple,        // items
    kDict,         // key, value, key, value
    kAttribute,    // owner
    kSubscript,    // owner, key
    kSlice,        // owner, start, stop, step
    kCall,         // function, arguments
    kFilter,       // subject, arguments
    kTest,         // subject, arguments
    kNot,          // operand
    kNegate,       // operand
    kAffirm,       // operand
    kAnd,          // left, right
    kOr,           // left, right
    kBinary,       // left, right
    kComparison,   // left, then kBinary nodes that hold only a right side
    kConditional,  // condition, value, otherwise
    kCapture,      // a block, whose output is the value
    // Statements. An expression as a statement is printed.
    kBlock,       // statements
    kIf,          // condition, block, condition, block
    kFor,         // target, items, condition, block, else block
    kSet,         // target, value
    kMacro,       // a default for each parameter, block
    kGeneration,  // block
    kBreak,
    kContinue,
  };

  Kind kind = Kind::kLiteral;
  Operator op = Operator::kAdd;
  int line = 0;
  int height = 0;
  std::string name;
  Value value;
  std::vector<Node> children;
  // The names of a call's last arguments, or of a macro's parameters.
  std::vector<std::string> keywords;
};

}  // namespace ft::data::jinja
