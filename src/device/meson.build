runtime_sources += files('cuda_module.cpp', 'device.cpp')
cuda_sources += files('cuda/gemm.cpp', 'cuda/gpu.cpp', 'cuda/graph_pool.cpp',
  'cuda/launcher.cpp', 'cuda/module.cpp', 'cuda/nccl.cpp')
