#include "worker/data/jinja/expression_parser.h"

#include <algorithm>
#include <optional>

namespace ft::data::jinja {
namespace {

constexpr int kMaxNesting = 100;
constexpr int kMaxHeight = 300;

struct OperatorSpelling {
  std::string_view word;
  Operator op;
  // A higher level binds tighter.
  int level;
};

constexpr int kComparisonLevel = 0;
constexpr int kUnaryLevel = 5;
constexpr OperatorSpelling kOperators[] = {
    {"==", Operator::kEqual, 0},       {"!=", Operator::kNotEqual, 0},
    {"<", Operator::kLess, 0},         {"<=", Operator::kLessOrEqual, 0},
    {">", Operator::kGreater, 0},      {">=", Operator::kGreaterOrEqual, 0},
    {"in", Operator::kIn, 0},          {"+", Operator::kAdd, 1},
    {"-", Operator::kSubtract, 1},     {"~", Operator::kJoin, 2},
    {"*", Operator::kMultiply, 3},     {"/", Operator::kDivide, 3},
    {"//", Operator::kFloorDivide, 3}, {"%", Operator::kModulo, 3},
    {"**", Operator::kPower, 4},
};

std::optional<Operator> TakeOperator(Tokens& tokens, int level) {
  if (level == kComparisonLevel && tokens.Peek(1).word == "in" && tokens.Skip("not")) {
    tokens.Take();
    return Operator::kNotIn;
  }
  for (const OperatorSpelling& spelling : kOperators) {
    if (spelling.level == level && tokens.Skip(spelling.word)) return spelling.op;
  }
  return std::nullopt;
}

}  // namespace

ExpressionParser::Nesting::Nesting(ExpressionParser& parser) : parser_(parser) {
  if (++parser.depth_ > kMaxNesting) parser.tokens_.Fail("it is nested too deeply");
}

void ExpressionParser::Adopt(Node& parent, Node child) const {
  parent.height = std::max(parent.height, child.height + 1);
  if (parent.height > kMaxHeight) tokens_.Fail("an expression is too long");
  parent.children.push_back(std::move(child));
}

Node ExpressionParser::Literal(Value value) const {
  return {.kind = Node::Kind::kLiteral, .line = tokens_.Peek().line, .value = std::move(value)};
}

Node ExpressionParser::Binary(Operator op, Node left, Node right) const {
  Node node = Make(Node::Kind::kBinary, std::move(left), std::move(right));
  node.op = op;
  return node;
}

Node ExpressionParser::ParseTuple(bool with_conditional) {
  const auto parse = [&] { return with_conditional ? ParseExpression() : ParseOr(); };
  Node first = parse();
  if (!tokens_.At(",")) return first;
  Node tuple = Make(Node::Kind::kTuple, std::move(first));
  while (tokens_.Skip(",") && !tokens_.At(")") && !tokens_.At(Token::Kind::kTagEnd)) {
    Adopt(tuple, parse());
  }
  return tuple;
}

Node ExpressionParser::ParseExpression() {
  const Nesting nesting(*this);
  Node value = ParseOr();
  while (tokens_.Skip("if")) {
    Node condition = ParseOr();
    Node otherwise = tokens_.Skip("else") ? ParseExpression() : Literal({});
    value = Make(Node::Kind::kConditional, std::move(condition), std::move(value),
                 std::move(otherwise));
  }
  return value;
}

Node ExpressionParser::ParseOr() {
  Node left = ParseAnd();
  while (tokens_.Skip("or")) left = Make(Node::Kind::kOr, std::move(left), ParseAnd());
  return left;
}

Node ExpressionParser::ParseAnd() {
  Node left = ParseNot();
  while (tokens_.Skip("and")) left = Make(Node::Kind::kAnd, std::move(left), ParseNot());
  return left;
}

Node ExpressionParser::ParseNot() {
  if (!tokens_.Skip("not")) return ParseComparison();
  const Nesting nesting(*this);
  return Make(Node::Kind::kNot, ParseNot());
}

Node ExpressionParser::ParseComparison() {
  Node chain = Make(Node::Kind::kComparison, ParseArithmetic(1));
  while (const auto op = TakeOperator(tokens_, kComparisonLevel)) {
    Node link = Make(Node::Kind::kBinary, ParseArithmetic(1));
    link.op = *op;
    Adopt(chain, std::move(link));
  }
  return std::move(chain.children.size() == 1 ? chain.children[0] : chain);
}

Node ExpressionParser::ParseArithmetic(int level) {
  if (level == kUnaryLevel) return ParseFilters(ParseUnary());
  Node left = ParseArithmetic(level + 1);
  while (const auto op = TakeOperator(tokens_, level)) {
    left = Binary(*op, std::move(left), ParseArithmetic(level + 1));
  }
  return left;
}

Node ExpressionParser::ParseUnary() {
  if (!tokens_.At("-") && !tokens_.At("+")) return ParsePostfix(ParsePrimary());
  const Nesting nesting(*this);
  const bool minus = tokens_.Take().word == "-";
  return Make(minus ? Node::Kind::kNegate : Node::Kind::kAffirm, ParseUnary());
}

Node ExpressionParser::ParsePrimary() {
  if (tokens_.At(Token::Kind::kName)) {
    Node node = Make(Node::Kind::kName);
    node.name = tokens_.Take().word;
    if (node.name == "true" || node.name == "True") return Literal(Value::Bool(true));
    if (node.name == "false" || node.name == "False") return Literal(Value::Bool(false));
    if (node.name == "none" || node.name == "None") return Literal(Value::Null());
    return node;
  }
  if (tokens_.At(Token::Kind::kLiteral)) {
    if (!tokens_.Peek().value.is_string()) return Literal(tokens_.Take().value);
    std::string text;
    while (tokens_.Peek().value.is_string()) text += tokens_.Take().value.str();
    return Literal(std::move(text));
  }
  if (tokens_.Skip("[")) return ParseItems(Node::Kind::kList, "]");
  if (tokens_.Skip("{")) return ParseItems(Node::Kind::kDict, "}");
  if (!tokens_.Skip("(")) tokens_.FailExpecting("an expression");
  Node inner = tokens_.At(")") ? Make(Node::Kind::kTuple) : ParseTuple();
  tokens_.Expect(")");
  return inner;
}

Node ExpressionParser::ParseItems(Node::Kind kind, std::string_view close) {
  Node node = Make(kind);
  while (!tokens_.Skip(close)) {
    Adopt(node, ParseExpression());
    if (kind == Node::Kind::kDict) {
      tokens_.Expect(":");
      Adopt(node, ParseExpression());
    }
    if (!tokens_.At(close)) tokens_.Expect(",");
  }
  return node;
}

Node ExpressionParser::ParsePostfix(Node subject) {
  while (true) {
    if (tokens_.Skip("[")) {
      subject = ParseSubscript(std::move(subject));
    } else if (tokens_.At("(")) {
      subject = Make(Node::Kind::kCall, std::move(subject));
      ParseArguments(subject);
    } else if (!tokens_.Skip(".")) {
      return subject;
    } else if (tokens_.Peek().value.is_int()) {
      subject = Make(Node::Kind::kSubscript, std::move(subject), Literal(tokens_.Take().value));
    } else {
      subject = Make(Node::Kind::kAttribute, std::move(subject));
      subject.name = tokens_.ExpectName();
    }
  }
}

Node ExpressionParser::ParseSubscript(Node subject) {
  const auto bound = [&] {
    return tokens_.At(":") || tokens_.At("]") ? Literal(Value::Null()) : ParseExpression();
  };
  Node node = Make(Node::Kind::kSubscript, std::move(subject), bound());
  if (tokens_.Skip(":")) {
    node.kind = Node::Kind::kSlice;
    Adopt(node, bound());
    Adopt(node, tokens_.Skip(":") ? bound() : Literal(Value::Null()));
  }
  tokens_.Expect("]");
  return node;
}

void ExpressionParser::ParseArguments(Node& call) {
  if (!tokens_.Skip("(")) return;
  while (!tokens_.Skip(")")) {
    if (tokens_.At("*") || tokens_.At("**")) tokens_.Fail("unpacked arguments are not supported");
    if (tokens_.Peek(1).word == "=" || !call.keywords.empty()) {
      call.keywords.push_back(tokens_.ExpectName());
      tokens_.Expect("=");
    }
    Adopt(call, ParseExpression());
    if (!tokens_.At(")")) tokens_.Expect(",");
  }
}

Node ExpressionParser::ParseFilters(Node subject) {
  while (true) {
    if (tokens_.Skip("|")) {
      subject = ParseFilter(std::move(subject));
    } else if (tokens_.Skip("is")) {
      subject = ParseTest(std::move(subject));
    } else {
      return subject;
    }
  }
}

Node ExpressionParser::ParseFilter(Node subject) {
  Node filter = Make(Node::Kind::kFilter, std::move(subject));
  filter.name = tokens_.ExpectName();
  ParseArguments(filter);
  return filter;
}

Node ExpressionParser::ParseTest(Node subject) {
  const bool negated = tokens_.Skip("not");
  Node test = Make(Node::Kind::kTest, std::move(subject));
  test.name = tokens_.ExpectName();
  const bool at_operand = tokens_.At(Token::Kind::kName) || tokens_.At(Token::Kind::kLiteral) ||
                          tokens_.At("[") || tokens_.At("{");
  if (at_operand && !tokens_.At("else") && !tokens_.At("or") && !tokens_.At("and")) {
    Adopt(test, ParsePostfix(ParsePrimary()));
  } else {
    ParseArguments(test);
  }
  return negated ? Make(Node::Kind::kNot, std::move(test)) : std::move(test);
}

}  // namespace ft::data::jinja
