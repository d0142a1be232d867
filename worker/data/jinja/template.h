#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "common/errors.h"
#include "worker/data/value/value.h"

namespace ft::data::jinja {

// The template is at fault whatever its input: it is malformed, uses what this engine lacks, or
// passes a limit. A plain InputError is one that Jinja2 would raise on this input too.
class TemplateFault : public InputError {
 public:
  using InputError::InputError;
};

struct Rendering {
  Text text;
  // Where each {% generation %} block begins and ends in the text.
  std::vector<std::pair<size_t, size_t>> generations;
};

struct Node;

// A Jinja template, with the settings and additions that transformers gives chat templates.
// The work and memory of a rendering are bounded by the size of its variables.
class Template {
 public:
  explicit Template(std::string_view source);

  // `date` is the YYYY-MM-DD at whose midnight `strftime_now` stands.
  Rendering Render(const Dict& variables, std::string_view date) const;

 private:
  std::shared_ptr<const Node> root_;
};

}  // namespace ft::data::jinja
