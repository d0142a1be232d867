#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <functional>
#include <string>

#include "common/errors.h"
#include "tests/support/temp_folder.h"
#include "worker/hub/json_file.h"
#include "worker/hub/model_config.h"

namespace ft::hub {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

// The message of the InputError that `call` throws.
inline std::string Refusal(const std::function<void()>& call) {
  try {
    call();
  } catch (const InputError& error) {
    return error.what();
  }
  return "(accepted)";
}

// A small Llama's config, with the members in `changes` set.
inline ModelConfig ConfigWith(const std::string& changes) {
  Json json = Json::parse(R"({"model_type": "llama", "vocab_size": 100, "hidden_size": 4096,
      "intermediate_size": 64, "num_hidden_layers": 4, "num_attention_heads": 64})");
  json.update(Json::parse("{" + changes + "}"));
  return ReadModelConfig(TempFolder().Write("config.json", json.dump()));
}

}  // namespace ft::hub
