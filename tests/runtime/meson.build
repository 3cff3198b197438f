runtime_tests += files('commands_test.cpp', 'folders_test.cpp')
rank_tests += files('client_test.cpp', 'fine_tuning_test.cpp', 'graphs_cuda_test.cpp',
  'loop_test.cpp', 'predictions_test.cpp')
