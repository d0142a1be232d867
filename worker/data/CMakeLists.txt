# Lets the compiler inline the small functions that every byte goes through.
add_compile_options(-fno-semantic-interposition)

add_subdirectory(value)
add_subdirectory(readers)
add_subdirectory(tokenizer)
add_subdirectory(jinja)

ft_library(ft_data HOT
  SOURCES cache.cc chat.cc chat_encoder.cc chat_template.cc collector.cc columns.cc dataset.cc
          encoder.cc findings.cc messages.cc packer.cc pipeline.cc preview.cc row_writer.cc
          schedule.cc sources.cc splits.cc text_model.cc token_ids.cc token_rows.cc
  DEPS ft_data_readers ft_jinja ft_tokenizer ft_hub ft_proto spdlog::spdlog yaml-cpp)
