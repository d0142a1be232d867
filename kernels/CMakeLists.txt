if(NOT FT_CUDA)
  return()
endif()

ft_library(ft_kernels
  SOURCES adamw.cu cross_entropy.cu float8.cu lora.cu noise.cu pack.cu reduce.cu rms_norm.cu rope.cu rows.cu
          short_attention.cu swiglu.cu
  DEPS wheel::cudart ft_hopper_kernels)

# These use instructions that only Hopper has, and no other card calls them.
ft_library(ft_hopper_kernels
  SOURCES gemm.cu gemm_adamw.cu gemm_rope.cu gemm_swiglu.cu tensor_map.cu
          packed_attention_backward.cu packed_attention_forward.cu packed_attention_schedule.cu
  DEPS wheel::cudart)
set_target_properties(ft_hopper_kernels PROPERTIES CUDA_ARCHITECTURES 90a-real)

foreach(target ft_kernels ft_hopper_kernels)
  set_target_properties(${target} PROPERTIES UNITY_BUILD OFF)
  # Division and square root to 2 ulp keep AdamW bound by memory instead of arithmetic.
  target_compile_options(${target} PRIVATE --prec-div=false --prec-sqrt=false
                                           --expt-relaxed-constexpr -Werror=all-warnings)
endforeach()
# An epilogue's arithmetic holds the tensor cores up.
set_source_files_properties(gemm_adamw.cu gemm_swiglu.cu PROPERTIES COMPILE_OPTIONS --use_fast_math)
