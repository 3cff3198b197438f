runtime_sources += files('checkpoint.cpp', 'companions.cpp', 'export_record.cpp', 'files.cpp',
  'lora_merge.cpp', 'manifest.cpp', 'model_export.cpp', 'model_folder.cpp', 'nf4_source.cpp',
  'published_names.cpp', 'starting_weights.cpp',
  'run_folder.cpp', 'safetensors.cpp', 'shards.cpp', 'slice_files.cpp', 'slice_index.cpp',
  'snapshots.cpp', 'stored_weight.cpp')
