cli_sources += files('command_line.cpp', 'completion.cpp', 'hosts.cpp', 'launch.cpp', 'launcher.cpp',
  'limits.cpp', 'mpi_job.cpp', 'predictions_file.cpp', 'run.cpp', 'session.cpp', 'signals.cpp')
main_source = files('main.cpp')
