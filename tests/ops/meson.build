runtime_tests += files('buffer_pool_test.cpp', 'reference_test.cpp', 'tuned_test.cpp')

executable('kernel-bench', meson.project_source_root() / 'bench/kernels.cpp',
  dependencies: actorpp_dep, build_by_default: false)
