sim_sources += files(
  'device_map.cpp',
  'document.cpp',
  'given.cpp',
  'keys.cpp',
  'model_config.cpp',
  'nearest.cpp',
  'parallel.cpp',
  'settings.cpp',
  'topology.cpp',
  'unknown_key.cpp',
)
