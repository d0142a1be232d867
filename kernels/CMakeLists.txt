if(NOT FT_CUDA)
  return()
endif()

ft_library(ft_kernels
  SOURCES adamw.cu cross_entropy.cu float8.cu noise.cu reduce.cu rms_norm.cu rope.cu rows.cu
          short_attention.cu swiglu.cu
  DEPS wheel::cudart)
set_target_properties(ft_kernels PROPERTIES UNITY_BUILD OFF)
# Division and square root to 2 ulp keep AdamW bound by memory instead of arithmetic.
target_compile_options(ft_kernels PRIVATE --prec-div=false --prec-sqrt=false --expt-relaxed-constexpr
                                          -Werror=all-warnings)
