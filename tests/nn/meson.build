runtime_tests += files('decode_test.cpp', 'gradient_test.cpp', 'head_test.cpp',
  'load_test.cpp', 'sequence_test.cpp',
  'tensor_test.cpp', 'whole_model.cpp')
