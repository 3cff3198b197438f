runtime_tests += files('checkpoint_test.cpp', 'cuts_test.cpp', 'model_folder_test.cpp')
