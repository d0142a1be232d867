ft_library(ft_observe SOURCES trace.cc DEPS ft_common wheel::torch)
