runtime_tests += files('order_test.cpp', 'records_test.cpp', 'streams_test.cpp', 'tokenizer_test.cpp')
