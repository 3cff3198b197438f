venv_python = meson.project_source_root() / '.venv/bin/python'
build_python = configuration_data()
build_python.set_quoted('ACTORPP_BUILD_PYTHON',
  import('fs').exists(venv_python) ? venv_python : 'python3')
configure_file(output: 'build_python.hpp', configuration: build_python)

data_script = files('actorpp_data.py')

runtime_sources += files(
  'batches.cpp',
  'cache.cpp',
  'corpus.cpp',
  'hub.cpp',
  'json_records.cpp',
  'megatron_format.cpp',
  'order.cpp',
  'prepare.cpp',
  'python.cpp',
  'record.cpp',
  'records_format.cpp',
  'text_format.cpp',
  'tokenizer.cpp',
)
