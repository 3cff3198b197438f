runtime_sources += files('run_job.cpp')
