runtime_sources += files(
  'attention.cpp',
  'block.cpp',
  'embedding.cpp',
  'functions.cpp',
  'head.cpp',
  'linear.cpp',
  'model_layer.cpp',
  'norm.cpp',
  'pass.cpp',
  'positions.cpp',
  'tape.cpp',
  'weights.cpp',
)
