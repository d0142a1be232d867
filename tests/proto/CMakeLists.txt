ft_test(spec_test SOURCES spec_test.cc DEPS ft_spec)
