pkg_check_modules(metrics REQUIRED IMPORTED_TARGET prometheus-cpp-core cpp-httplib)

ft_library(ft_metrics SOURCES endpoint.cc families.cc metrics.cc DEPS ft_fleet PkgConfig::metrics OpenSSL::SSL)
