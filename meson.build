project('actorpp', 'cpp',
  version: '0.1.0',
  meson_version: '>=1.3',
  default_options: ['cpp_std=c++20', 'optimization=2', 'debug=false', 'warning_level=3', 'werror=true'],
)

# Designated initializers leave fields at their defaults on purpose.
add_project_arguments('-Wno-missing-field-initializers', language: 'cpp')
if meson.is_subproject()
  # Another project's compiler may warn of more than ours does.
  add_project_arguments('-Wno-error', language: 'cpp')
endif
fs = import('fs')
includes = include_directories('include', 'src', '.')
public_includes = include_directories('include')
standalone = not meson.is_subproject()

# Each room adds its files to the library that it belongs to.
sim_sources = []
runtime_sources = []
runtime_libraries = []

subdir('dsl')
foreach room : ['spec', 'schedule', 'protocol', 'plan']
  subdir('src' / room)
endforeach

toml_dep = dependency('tomlplusplus')
fmt_dep = dependency('fmt')
sim_deps = [toml_dep, fmt_dep, dependency('nlohmann_json'), dependency('threads')]
sim_library = static_library('actorpp-sim', sim_sources,
  include_directories: includes, dependencies: sim_deps, cpp_pch: 'src/pch/sim.hpp',
  install: standalone)
actorpp_sim_dep = declare_dependency(
  link_with: sim_library, include_directories: includes, dependencies: sim_deps)

if not get_option('sim_only')
  # Their options yield only to the top project's, which need not be ours.
  libtorch = subproject('libtorch', default_options: {'libtorch': get_option('libtorch')})
  mpi = subproject('mpi', default_options: {'mpi': get_option('mpi')})
  cuda = subproject('cuda', default_options: {'cuda': get_option('cuda')})
  xxhash_dep = dependency('libxxhash')
  runtime_deps = [
    actorpp_sim_dep,
    dependency('libtorch'),
    dependency('caf'),
    mpi.get_variable('mpi_dep'),
    xxhash_dep,
  ]
  foreach room : ['site', 'device', 'comm', 'ops', 'store', 'data', 'models', 'modules',
                  'engine', 'report']
    subdir('src' / room)
  endforeach
  subdir('actors')
  subdir('src/runtime')

  runtime_library = static_library('actorpp', runtime_sources,
    dependencies: runtime_deps, link_with: runtime_libraries, cpp_pch: 'src/pch/runtime.hpp',
    install: standalone)
  actorpp_dep = declare_dependency(link_with: runtime_library, dependencies: runtime_deps)

  torch_folder = libtorch.get_variable('root') / 'lib'
  cuda_deps = []
  if cuda.get_variable('cuda').found()
    nccl = subproject('nccl')
    cuda_deps = [cuda.get_variable('cuda'), dependency('nccl')]
    rpath = ':'.join(torch_folder, cuda.get_variable('library_folders'),
      nccl.get_variable('library_folders'))
    shared_module('actorpp-cuda', cuda_sources, include_directories: includes,
      dependencies: cuda_deps, link_args: '-Wl,--no-undefined', gnu_symbol_visibility: 'hidden',
      build_rpath: rpath, install: true, install_dir: module_folder,
      install_rpath: rpath.replace(venv, carries_venv ? '$ORIGIN' / carried_name : venv))
  endif
  # Beside the program.
  configure_file(input: data_script, output: '@PLAINNAME@', copy: true, install_dir: data_folder)

  cli_sources = []
  subdir('src/cli')
  carried_from_program = '$ORIGIN' / fs.relative_to(module_folder / carried_name, program_folder)
  program = executable('actorpp', cli_sources,
    dependencies: [actorpp_dep, dependency('CLI11', required: standalone, disabler: true)],
    cpp_args: '-DACTORPP_VERSION="@0@"'.format(meson.project_version()),
    cpp_pch: 'src/pch/runtime.hpp', override_options: ['optimization=1'],
    build_by_default: standalone, build_rpath: torch_folder, install: standalone,
    install_rpath: torch_folder.replace(venv, carries_venv ? carried_from_program : venv))
  custom_target(command: [program, 'schema'], output: 'topology.schema.json', capture: true,
    build_by_default: standalone, install: standalone, install_dir: data_folder)
endif

subdir('packaging')
if standalone
  if get_option('tests')
    subdir('tests')
  endif
  subdir('examples')
endif
