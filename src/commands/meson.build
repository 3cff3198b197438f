runtime_sources += files('check.cpp', 'data.cpp', 'export.cpp', 'front_end.cpp', 'init.cpp',
  'inputs.cpp', 'plan.cpp', 'plan_search.cpp', 'run_folders.cpp', 'simulate.cpp', 'study.cpp')

cpp = meson.get_compiler('cpp')
versions = configuration_data()
versions.set_quoted('ACTORPP_VERSION', meson.project_version())
versions.set_quoted('ACTORPP_LIBTORCH_VERSION', dependency('libtorch').version())
versions.set('ACTORPP_CAF_VERSION', caf_version)
versions.set('ACTORPP_NCCL_VERSION', cuda_deps.length() == 0 ? '0' :
  cpp.get_define('NCCL_VERSION_CODE', prefix: '#include <nccl.h>', dependencies: cuda_deps))
configure_file(output: 'built_with.hpp', configuration: versions)
