#pragma once

#include <string_view>

#include "worker/data/value/value.h"

namespace ft::data {

// Whether a file starts with a line such as "IQ== 0".
bool LooksLikeTiktoken(std::string_view bytes);

// The `model` of a tokenizer.json that encodes as the ranks in a tiktoken file do.
Value TiktokenModel(std::string_view bytes);

}  // namespace ft::data
