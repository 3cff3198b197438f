runtime_sources += files('job.cpp')
