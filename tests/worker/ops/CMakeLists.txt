ft_test(ops_test SOURCES huge_test.cc layer_kernels_test.cc optimizer_test.cc DEPS ft_ops)
ft_always_unity(ops_test)

if(FT_CUDA)
  target_sources(ops_test PRIVATE matmul_kernels_test.cc)
  add_executable(kernel_bench EXCLUDE_FROM_ALL)
  ft_configure(kernel_bench SOURCES kernel_bench.cc DEPS ft_ops)
  set_target_properties(kernel_bench PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
endif()
