runtime_sources += files('bucket_state.cpp', 'engine.cpp', 'feed.cpp', 'payload.cpp', 'worker.cpp')
runtime_sources += files('layer_timing.cpp')
runtime_sources += files('fp8_carry.cpp')
