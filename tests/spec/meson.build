sim_tests += files('config_test.cpp', 'model_spec_test.cpp', 'parts_test.cpp')
