runtime_tests += files('buffer_pool_test.cpp', 'experts_test.cpp', 'gemm_test.cpp',
  'linear_attention_test.cpp', 'precision_test.cpp', 'reference_test.cpp', 'tuned_test.cpp')
rank_tests += files('cuda_attention_test.cpp', 'cuda_experts_test.cpp', 'cuda_kernels_test.cpp',
  'cuda_nf4_test.cpp')
