ft_library(ft_hub
  SOURCES adapter_config.cc cache.cc http.cc hub_api.cc json_file.cc model_config.cc
          repository.cc result_folder.cc rope.cc safetensors.cc
  DEPS ft_common CURL::libcurl nlohmann_json::nlohmann_json spdlog::spdlog)

ft_library(ft_merge HOT SOURCES merge.cc DEPS ft_hub)
