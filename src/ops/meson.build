runtime_sources += files(
  'ops.cpp',
  'random_key.cpp',
  'reference/attention.cpp',
  'reference/layers.cpp',
  'reference/optimizers.cpp',
  'reference/random.cpp',
)
