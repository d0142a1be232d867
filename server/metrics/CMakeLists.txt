pkg_check_modules(prometheus REQUIRED IMPORTED_TARGET prometheus-cpp-pull)

ft_library(ft_metrics SOURCES families.cc metrics.cc DEPS ft_fleet PkgConfig::prometheus)
