runtime_tests += files('sampling_test.cpp')
runtime_tests += files('precision_test.cpp')
runtime_tests += files('stream_timer_test.cpp')
runtime_tests += files('fp8_group_test.cpp')
