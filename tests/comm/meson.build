rank_tests += files('nccl_test.cpp', 'transport_test.cpp')
