ft_library(ft_rpc SOURCES channel.cc DEPS ft_common PkgConfig::grpc)
