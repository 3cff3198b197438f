cli_sources += files(
  'eval.cpp',
  'generate.cpp',
  'gpus.cpp',
  'host_share.cpp',
  'main.cpp',
  'recorded_run.cpp',
  'resume.cpp',
  'run.cpp',
  'session.cpp',
  'signals.cpp',
  'startup.cpp',
)
cli_sources += files('export.cpp', 'launch.cpp', 'mpi_job.cpp')
cli_sources += files('report.cpp')
cli_sources += files('check.cpp', 'plan.cpp', 'simulate.cpp', 'study.cpp')
