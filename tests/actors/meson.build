rank_tests += files('job_test.cpp')
runtime_tests += files('scheduler_test.cpp')

executable('overhead-bench', meson.project_source_root() / 'bench/overhead.cpp',
  dependencies: actorpp_dep, build_by_default: false)
