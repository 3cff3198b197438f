runtime_tests += files('buffer_pool_test.cpp', 'reference_test.cpp', 'tuned_test.cpp')
rank_tests += files('cuda_test.cpp')

# Only this room's objects, so that trying a kernel does not build the rest.
executable('kernel-bench', meson.project_source_root() / 'bench/kernels.cpp',
  objects: runtime_library.extract_objects(ops_sources, device_sources, site_sources), link_with: runtime_libraries,
  dependencies: runtime_deps, cpp_args: '-ffp-contract=fast', build_by_default: false)

runtime_tests += files('precision_test.cpp')
