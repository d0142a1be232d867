ft_library(ft_scheduler HOT SOURCES scheduler.cc)
