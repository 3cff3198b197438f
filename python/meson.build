extension = interpreter.extension_module('_core', units['python'],
  link_with: [cli_library, shared_runtime],
  dependencies: [runtime_deps, interpreter.dependency(),
    meson.get_compiler('cpp').find_library('torch_python', dirs: torch_folder)],
  cpp_args: ['-idirafter', libtorch.get_variable('root') / 'include/torch/csrc/api/include'],
  override_options: ['optimization=1'],
  # scripts/setup links it into the package, where $ORIGIN would be another folder.
  build_rpath: ':'.join(meson.project_build_root(), torch_folder))

built_for = configure_file(input: 'built_for.in', output: 'built_for',
  configuration: {'TORCH_VERSION': dependency('libtorch').version()})
