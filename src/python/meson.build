python_sources += files('commands.cpp', 'errors.cpp', 'module.cpp', 'ranks.cpp', 'runtime.cpp',
  'schedules.cpp', 'transformers.cpp')
