#pragma once

#include <utility>

#include "worker/data/jinja/lexer.h"
#include "worker/data/jinja/node.h"

namespace ft::data::jinja {

// Jinja's expressions, by recursive descent. It bounds both its own depth and the tree's.
class ExpressionParser {
 public:
  explicit ExpressionParser(Tokens& tokens) : tokens_(tokens) {}

  // Expressions with commas between them make a tuple.
  Node ParseTuple(bool with_conditional = true);
  Node ParseExpression();
  // Any filters, tests and calls that follow `subject`.
  Node ParseFilters(Node subject);
  Node ParseFilter(Node subject);

  Node Literal(Value value) const;
  void Adopt(Node& parent, Node child) const;
  template <typename... Children>
  Node Make(Node::Kind kind, Children... children) const {
    Node node{.kind = kind, .line = tokens_.Peek().line};
    (Adopt(node, std::move(children)), ...);
    return node;
  }

  // Counts a level of nesting while it lives.
  class Nesting {
   public:
    explicit Nesting(ExpressionParser& parser);
    ~Nesting() { --parser_.depth_; }

   private:
    ExpressionParser& parser_;
  };

 private:
  Node ParseOr();
  Node ParseAnd();
  Node ParseNot();
  Node ParseComparison();
  Node ParseArithmetic(int level);
  Node ParseUnary();
  Node ParsePrimary();
  Node ParsePostfix(Node subject);
  Node ParseSubscript(Node subject);
  Node ParseTest(Node subject);
  Node ParseItems(Node::Kind kind, std::string_view close);
  void ParseArguments(Node& call);
  Node Binary(Operator op, Node left, Node right) const;

  Tokens& tokens_;
  int depth_ = 0;
};

}  // namespace ft::data::jinja
