cli_sources += files('completion.cpp', 'hosts.cpp', 'launch.cpp', 'launcher.cpp', 'limits.cpp',
  'main.cpp', 'mpi_job.cpp', 'predictions_file.cpp', 'run.cpp', 'session.cpp', 'signals.cpp')
