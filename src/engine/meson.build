runtime_sources += files('bucket_state.cpp', 'engine.cpp', 'feed.cpp', 'payload.cpp', 'worker.cpp')
