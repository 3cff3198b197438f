runtime_sources += files(
  'checkpoint.cpp',
  'checkpoint_reader.cpp',
  'companions.cpp',
  'cuts.cpp',
  'files.cpp',
  'lora_merge.cpp',
  'manifest.cpp',
  'model_export.cpp',
  'model_folder.cpp',
  'run_folder.cpp',
  'safetensors.cpp',
  'slice_files.cpp',
)
