sim_tests += files('csv_test.cpp', 'fixed_test.cpp', 'search_test.cpp', 'verify_test.cpp')
