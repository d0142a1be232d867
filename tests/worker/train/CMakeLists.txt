ft_test(train_test SOURCES head_test.cc parity_test.cc plan_test.cc split_test.cc
                                weight_store_test.cc DEPS ft_train)
ft_always_unity(train_test)
