add_subdirectory(value)
add_subdirectory(readers)

ft_library(ft_data HOT
  SOURCES cache.cc collector.cc columns.cc dataset.cc findings.cc packer.cc pipeline.cc
          row_writer.cc schedule.cc sources.cc splits.cc token_ids.cc token_rows.cc
  DEPS ft_data_readers ft_hub ft_proto spdlog::spdlog yaml-cpp)
