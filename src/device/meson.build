device_sources = files('cuda_module.cpp', 'device.cpp')
runtime_sources += device_sources
cuda_sources = files('cuda/gpu.cpp', 'cuda/module.cpp', 'cuda/nccl.cpp')
