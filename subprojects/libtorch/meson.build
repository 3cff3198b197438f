project('libtorch', 'cpp', meson_version: '>=1.3')

root = get_option('libtorch')
if root == ''
  # find_spec locates the wheel without the seconds that importing it takes.
  root = run_command(meson.global_source_root() / '.venv/bin/python', '-c',
    'import importlib.util as u, os; print(os.path.realpath(u.find_spec("torch").submodule_search_locations[0]))',
    check: true).stdout().strip()
endif

cpp = meson.get_compiler('cpp')
meson.override_dependency('libtorch', declare_dependency(
  # Searched last, because the wheel bundles the headers of another fmt than the one we link.
  compile_args: ['-idirafter', root / 'include'],
  link_args: ['-Wl,-rpath,' + root / 'lib'],
  dependencies: [
    cpp.find_library('torch_cpu', dirs: root / 'lib'),
    cpp.find_library('c10', dirs: root / 'lib'),
  ],
  variables: {'root': root},
))
