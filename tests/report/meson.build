runtime_tests += files('page_test.cpp', 'run_report_test.cpp', 'trace_test.cpp')
