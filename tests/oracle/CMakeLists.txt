add_library(slow_disk MODULE)
ft_configure(slow_disk SOURCES slow_disk.cc)
set_target_properties(slow_disk PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
