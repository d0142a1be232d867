#pragma once

#include "worker/hub/json_file.h"
#include "worker/hub/model_config.h"

namespace ft::hub {

// A config's RoPE settings as one object that has `rope_type` and `rope_theta`, whichever way the
// file spells them.
Fields RopeParameters(const Fields& file);

// Fills in the frequencies and the amplitude, from the config's head_dim and context_length.
void ReadRope(const Fields& file, ModelConfig& config);

}  // namespace ft::hub
