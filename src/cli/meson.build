cli_sources += files(
  'eval.cpp',
  'generate.cpp',
  'host_share.cpp',
  'main.cpp',
  'resume.cpp',
  'run.cpp',
  'session.cpp',
  'signals.cpp',
  'startup.cpp',
)
