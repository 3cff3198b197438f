runtime_sources += files('cuda_module.cpp', 'device.cpp')
cuda_sources += files('cuda/gpu.cpp', 'cuda/graph_pool.cpp', 'cuda/module.cpp', 'cuda/nccl.cpp')
