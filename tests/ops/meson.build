runtime_tests += files('buffer_pool_test.cpp', 'reference_test.cpp', 'tuned_test.cpp')
rank_tests += files('cuda_test.cpp')

executable('kernel-bench', meson.project_source_root() / 'bench/kernels.cpp',
  dependencies: actorpp_dep, cpp_args: '-ffp-contract=fast', build_by_default: false)

runtime_tests += files('precision_test.cpp')
