project('actorpp', 'cpp',
  version: '0.1.0',
  meson_version: '>=1.3',
  default_options: ['cpp_std=c++20', 'optimization=2', 'debug=false', 'warning_level=3', 'werror=true'],
)

# Designated initializers leave fields at their defaults on purpose.
add_project_arguments('-Wno-missing-field-initializers', language: 'cpp')
# g++ takes a source file that a unit includes for a header.
add_project_arguments(meson.get_compiler('cpp').get_supported_arguments('-Wno-subobject-linkage'),
  language: 'cpp')
if meson.is_subproject()
  # Another project's compiler may warn of more than ours does.
  add_project_arguments('-Wno-error', language: 'cpp')
endif
fs = import('fs')
includes = include_directories('include', 'src', '.')
public_includes = include_directories('include')
standalone = not meson.is_subproject()
is_wheel = get_option('python') == 'wheel'
installs = standalone and not is_wheel  # a wheel has a layout of its own

# Each folder adds its files to the library or the program that they belong to.
sim_sources = []
runtime_sources = []
cuda_sources = []
cli_sources = []
python_sources = []
# For files that cannot share their folder's unit.
runtime_lone_sources = []
runtime_libraries = []

see_packages = 'docs/install.md lists the packages that a build needs'
toml_dep = dependency('tomlplusplus', not_found_message: see_packages)
fmt_dep = dependency('fmt', not_found_message: see_packages)
sim_deps = [toml_dep, fmt_dep, dependency('nlohmann_json', not_found_message: see_packages), dependency('threads')]
subdir('dsl')
foreach room : ['base', 'spec', 'schedule', 'program', 'protocol', 'cost', 'sim', 'plan']
  subdir('src' / room)
endforeach

if not get_option('sim_only')
  torch_root = get_option('libtorch')
  if get_option('python') != 'none'
    interpreter = import('python').find_installation(pure: false)
    if torch_root == ''
      torch_root = run_command(interpreter, 'subprojects/libtorch/find_torch.py', check: false).stdout().strip()
    endif
  endif
  # Their options yield only to the top project's, which need not be ours.
  libtorch = subproject('libtorch', default_options: {'libtorch': torch_root})
  mpi = subproject('mpi', default_options: {'mpi': get_option('mpi')})
  cuda = subproject('cuda', default_options: {'cuda': get_option('cuda')})
  cuda_deps = []
  if cuda.get_variable('cuda').found()
    nccl = subproject('nccl')
    cuda_deps = [cuda.get_variable('cuda'), dependency('nccl')]
  endif
  xxhash_dep = dependency('libxxhash')
  runtime_deps = [
    declare_dependency(include_directories: includes, dependencies: sim_deps),
    dependency('libtorch'),
    dependency('caf'),
    mpi.get_variable('mpi_dep'),
    xxhash_dep,
  ]
  foreach room : ['site', 'device', 'comm', 'ops', 'store', 'data', 'objective', 'nn', 'modules',
                  'optim', 'zero', 'engine', 'report']
    subdir('src' / room)
  endforeach
  subdir('actors')
  subdir('src/runtime')
  subdir('src/commands')
  subdir('src/cli')
  subdir('src/python')
endif

sim_tests = []
runtime_tests = []
rank_tests = []
if standalone and get_option('tests')
  foreach room : ['dsl', 'spec', 'schedule', 'protocol', 'plan']
    subdir('tests' / room)
  endforeach
  if not get_option('sim_only')
    foreach room : ['comm', 'ops', 'store', 'data', 'nn', 'engine', 'report', 'actors', 'runtime']
      subdir('tests' / room)
    endforeach
  endif
endif

# A folder's files are compiled as one unit, since most of a file's time goes to its headers and to
# their templates. Meson's own unity build cuts a target's list by count, and names files by absolute
# paths, so a new file would change every unit, and checkouts could not share ccache's results.
unit_template = files('src/pch/unit.cpp.in')
units = {}
foreach target, sources : {
  'sim': sim_sources,
  'runtime': runtime_sources,
  'cuda': cuda_sources,
  'cli': cli_sources,
  'python': python_sources,
  'sim_tests': sim_tests,
  'runtime_tests': runtime_tests,
  'rank_tests': rank_tests,
}
  folders = {}
  foreach source : sources
    path = fs.relative_to(source, meson.project_source_root())
    # Subfolders join their parent's unit, but for the kernels, which reuse names on each device.
    words = fs.parent(path).split('/')
    folder = words.length() > 2 and words[1] != 'ops' ? words[0] / words[1] : fs.parent(path)
    folders += {folder: folders.get(folder, '') + f'#include "@path@"\n'}
  endforeach
  made = []
  foreach folder, lines : folders
    # A folder's files may belong to two targets.
    name = target.endswith('_tests') or target == 'cuda' ? target / fs.name(folder) : folder
    made += configure_file(input: unit_template, output: name.underscorify() + '.unit.cpp',
      configuration: {'INCLUDES': lines})
  endforeach
  units += {target: made}
endforeach

sim_library = static_library('actorpp-sim', units['sim'],
  include_directories: includes, dependencies: sim_deps, install: installs)
actorpp_sim_dep = declare_dependency(
  link_with: sim_library, include_directories: includes, dependencies: sim_deps)

if not get_option('sim_only')
  runtime_library = static_library('actorpp', units['runtime'], runtime_lone_sources,
    dependencies: [actorpp_sim_dep, runtime_deps], link_with: runtime_libraries,
    cpp_pch: 'src/pch/runtime.hpp', install: installs)
  actorpp_dep = declare_dependency(link_with: runtime_library,
    dependencies: [actorpp_sim_dep, runtime_deps])

  torch_folder = libtorch.get_variable('root') / 'lib'
  if cuda_deps.length() > 0
    rpath = ':'.join(torch_folder, cuda.get_variable('library_folders'),
      nccl.get_variable('library_folders'))
    cubins = custom_target(output: 'cubins.cpp', depend_files: kernel_sources,
      command: [find_program('python3'), files('scripts/compile_kernels.py'),
        cuda.get_variable('libraries')['nvrtc'], '@OUTPUT@',
        get_option('werror') and standalone ? ['--werror'] : []])
    cuda_module = shared_module('actorpp-cuda', units['cuda'], cubins, include_directories: includes,
      dependencies: cuda_deps, link_args: '-Wl,--no-undefined', gnu_symbol_visibility: 'hidden',
      build_rpath: rpath, install: not is_wheel, install_dir: module_folder, install_rpath: rpath)
  endif
  # Beside the program. Python runs a zip archive that has a __main__.py, so it is one file to ship.
  if is_wheel
    data_folder = interpreter.get_install_dir() / 'actorpp/lib'
  endif
  custom_target(input: data_script_sources, output: 'actorpp_data.py',
    command: [find_program('python3'), '-m', 'zipfile', '-c', '@OUTPUT@', '@INPUT@'],
    build_by_default: true, install: true, install_dir: data_folder)

  cli_library = static_library('actorpp-cli', units['cli'], build_by_default: standalone,
    dependencies: [runtime_deps, dependency('CLI11', required: standalone, disabler: true)],
    override_options: ['optimization=1'])
  program = executable('actorpp', main_source, link_with: cli_library, dependencies: actorpp_dep,
    build_by_default: standalone, build_rpath: torch_folder, install: installs,
    install_rpath: torch_folder)
  custom_target(command: [program, 'schema'], output: 'topology.schema.json', capture: true,
    build_by_default: standalone, install: standalone, install_dir: data_folder)

  if get_option('python') != 'none'
    # Shared, so that a wheel's program, binding and C++ users have one copy. It is beside the
    # CUDA module and the data script, and finds them there.
    shared_runtime = shared_library('actorpp', link_whole: [runtime_library, sim_library],
      dependencies: runtime_deps, link_args: '-Wl,-Bsymbolic-functions', build_rpath: torch_folder)
    subdir('python')
  endif
endif

subdir('packaging')
if installs
  if get_option('tests')
    subdir('tests')
  endif
  subdir('examples')
  subdir('bench')
endif
