find_package(ZLIB REQUIRED)

ft_library(ft_data_readers HOT
  SOURCES csv_reader.cc json_reader.cc parquet_reader.cc reader.cc text_reader.cc text_stream.cc
  DEPS ft_data_value ZLIB::ZLIB)
target_link_libraries(ft_data_readers PRIVATE wheel::arrow)
