rank_tests += files('transport_test.cpp')
