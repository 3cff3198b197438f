data_script = files('actorpp_data.py')

runtime_sources += files(
  'batches.cpp',
  'cache.cpp',
  'corpus.cpp',
  'hub.cpp',
  'json_records.cpp',
  'megatron_format.cpp',
  'microbatch.cpp',
  'order.cpp',
  'prepare.cpp',
  'python.cpp',
  'record.cpp',
  'records_format.cpp',
  'text_format.cpp',
  'tokenizer.cpp',
)
