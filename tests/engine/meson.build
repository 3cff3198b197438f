runtime_tests += files('sampling_test.cpp')
runtime_tests += files('precision_test.cpp')
runtime_tests += files('timesheet_test.cpp')
