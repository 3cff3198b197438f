runtime_sources += files(
  'ceilings.cpp',
  'charts.cpp',
  'console.cpp',
  'meter.cpp',
  'metrics.cpp',
  'operators.cpp',
  'page.cpp',
  'profile.cpp',
  'run_report.cpp',
  'settings.cpp',
  'tensorboard.cpp',
  'trace.cpp',
)
