sim_sources += files(
  'architecture.cpp',
  'config.cpp',
  'family.cpp',
  'gpt2.cpp',
  'llama.cpp',
  'loads.cpp',
  'lora.cpp',
  'model_spec.cpp',
  'parameters.cpp',
  'precision.cpp',
  'rotary.cpp',
  't5.cpp',
)
