ft_library(ft_plan
  SOURCES compute_time.cc describe.cc flops.cc memory_model.cc plan.cc time_model.cc
  DEPS ft_model ft_proto)
ft_always_unity(ft_plan)
