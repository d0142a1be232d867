#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "worker/hub/model_config.h"
#include "worker/hub/safetensors.h"

namespace ft::hub {

// A PEFT LoRA adapter, as far as this trainer goes.
struct AdapterConfig {
  int64_t rank = 0;
  double alpha = 0;
  double dropout = 0;
  // Scales by alpha / sqrt(rank) instead of alpha / rank.
  bool rank_stabilized = false;
  // Layer names such as "q_proj".
  std::vector<std::string> targets;
  std::string base_model;
  std::string base_revision;
};

// Reads a folder's adapter_config.json. A PEFT option that we lack is refused by name.
AdapterConfig ReadAdapterConfig(const fs::path& folder);
void WriteAdapterConfig(const AdapterConfig& adapter, const fs::path& folder);

// Writes config.json so that transformers 4 and 5 both read it, with the weights' type and
// `config.vocab_size`.
void WriteModelConfig(const ModelConfig& config, DataType type, const fs::path& folder);

// Writes the base folder's generation_config.json, or a new one, with `stop_tokens` among the
// tokens that end generation.
void WriteGenerationConfig(const fs::path& base_folder, const std::vector<int32_t>& stop_tokens,
                           const fs::path& folder);

}  // namespace ft::hub
