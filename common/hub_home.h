#pragma once

#include <filesystem>
#include <string>

namespace ft {

// Where Hugging Face's tools keep this user's token and cache: HF_HOME, or its default.
std::filesystem::path HubHome();

// This user's token, from HF_TOKEN or from the file that `hf auth login` writes. Empty if none.
std::string LocalHubToken();

// Whether an environment variable says how to reach the Hub or where to cache it.
bool IsHubVariable(const std::string& name);

}  // namespace ft
