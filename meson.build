project('actorpp', 'cpp',
  version: '0.1.0',
  meson_version: '>=1.3',
  default_options: ['cpp_std=c++20', 'optimization=2', 'debug=false', 'warning_level=3', 'werror=true'],
)

# Designated initializers leave fields at their defaults on purpose.
add_project_arguments('-Wno-missing-field-initializers', language: 'cpp')
includes = include_directories('include', 'src', '.')

# Each room adds its files to the library that it belongs to.
sim_sources = []
runtime_sources = []
runtime_libraries = []

subdir('dsl')
foreach room : ['spec', 'schedule', 'protocol', 'plan']
  subdir('src' / room)
endforeach

sim_deps = [dependency('tomlplusplus'), dependency('fmt'), dependency('nlohmann_json'), dependency('threads')]
sim_library = static_library('actorpp-sim', sim_sources,
  include_directories: includes, dependencies: sim_deps, cpp_pch: 'src/pch/sim.hpp')
actorpp_sim_dep = declare_dependency(
  link_with: sim_library, include_directories: includes, dependencies: sim_deps)

if not get_option('sim_only')
  runtime_deps = [
    actorpp_sim_dep,
    dependency('libtorch'),
    dependency('caf'),
    subproject('mpi').get_variable('mpi_dep'),
    dependency('libxxhash'),
  ]
  foreach room : ['device', 'comm', 'ops', 'store', 'data', 'models', 'modules', 'engine', 'report']
    subdir('src' / room)
  endforeach
  subdir('actors')

  runtime_library = static_library('actorpp', runtime_sources,
    dependencies: runtime_deps, link_with: runtime_libraries, cpp_pch: 'src/pch/runtime.hpp')
  actorpp_dep = declare_dependency(link_with: runtime_library, dependencies: runtime_deps)

  cuda_dep = subproject('cuda').get_variable('cuda')
  if cuda_dep.found()
    shared_module('actorpp-cuda', cuda_sources, include_directories: includes,
      dependencies: [cuda_dep, dependency('nccl')], link_args: '-Wl,--no-undefined',
      gnu_symbol_visibility: 'hidden')
  endif

  cli_sources = []
  subdir('src/cli')
  executable('actorpp', cli_sources, dependencies: [actorpp_dep, dependency('CLI11')],
    cpp_args: '-DACTORPP_VERSION="@0@"'.format(meson.project_version()),
    cpp_pch: 'src/pch/runtime.hpp', override_options: ['optimization=1'])
  configure_file(input: data_script, output: '@PLAINNAME@', copy: true)  # beside the program
endif

if get_option('tests')
  subdir('tests')
endif
subdir('examples')
