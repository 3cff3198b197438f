runtime_tests += files('sampling_test.cpp')
