# site-packages/actorpp/ is the Python package, and a prefix with bin/, lib/ and include/ too.
package_folder = interpreter.get_install_dir() / 'actorpp'
cpp = meson.get_compiler('cpp')
if cpp.get_define('MPICH_NUMVERSION', prefix: '#include <mpi.h>',
  dependencies: mpi.get_variable('mpi_dep')) == ''
  error('A wheel runs on MPICH\'s wheel, so it is built with an MPICH; name one with -Dmpi=FOLDER')
endif

interpreter.install_sources('../../python/_actorpp_program.py')
install_subdir('../../python/actorpp', install_dir: interpreter.get_install_dir(),
  exclude_directories: ['__pycache__', '_transformers/__pycache__'],
  exclude_files: ['built_for', fs.name(extension.full_path())])
install_data(built_for, install_dir: package_folder)
install_subdir('../../include/actorpp', install_dir: package_folder / 'include')

# From site-packages. MPICH's wheel installs its library in the environment's lib/.
library_folders = ['actorpp/lib', 'torch/lib', '../..', 'nvidia/cu13/lib', 'nvidia/nccl/lib']
binaries = [
  [executable('actorpp-shared', main_source, link_with: [cli_library, shared_runtime],
    dependencies: runtime_deps), 'bin', 'actorpp'],
  [shared_runtime, 'lib', 'libactorpp.so'],
  [extension, '', fs.name(extension.full_path())],
]
if cuda_deps.length() > 0
  binaries += [[cuda_module, 'lib', 'libactorpp-cuda.so']]
endif
foreach binary : binaries
  runpath = []
  foreach folder : library_folders
    runpath += (binary[1] == '' ? '$ORIGIN/..' : '$ORIGIN/../..') / folder
  endforeach
  # A RUNPATH yields to LD_LIBRARY_PATH, which is how a cluster's MPI takes the wheel's place.
  custom_target(input: binary[0], output: binary[2], install: true,
    install_dir: package_folder / binary[1],
    command: [find_program('relocate'), '@INPUT@', '@OUTPUT@', ':'.join(runpath)])
endforeach

# The libraries that a machine without our build's packages lacks, with their licenses.
foreach name : ['caf_core', 'fmt', 'tomlplusplus', 'xxhash']
  file = run_command(cpp.cmd_array(), f'-print-file-name=lib@name@.so', check: true).stdout().strip()
  if fs.is_absolute(file)
    soname = run_command('patchelf', '--print-soname', file, check: true).stdout().strip()
    custom_target(input: file, output: soname, command: ['cp', '@INPUT@', '@OUTPUT@'],
      install: true, install_dir: package_folder / 'lib')
  endif
endforeach
foreach name : ['libcaf', 'libcli11', 'libfmt', 'libtomlplusplus', 'libxxhash', 'nlohmann-json3']
  if fs.exists(f'/usr/share/doc/@name@-dev/copyright')
    custom_target(input: f'/usr/share/doc/@name@-dev/copyright', output: name + '.txt',
      command: ['cp', '@INPUT@', '@OUTPUT@'], install: true, install_dir: package_folder / 'licenses')
  endif
endforeach

torch = '${prefix}/../torch'
environment = '${prefix}/../../../..'
own = ['${prefix}/lib/libactorpp.so', torch / 'lib/libtorch_cpu.so', torch / 'lib/libc10.so',
  '-Wl,-rpath,${prefix}/lib:' + torch / 'lib']
packages = {
  'actorpp-mpi': {
    'purpose': 'The MPI of actorpp\'s environment',
    'links': [environment / 'lib/libmpi.so.12', '-Wl,-rpath,' + environment / 'lib'],
    'includes': [environment / 'include'],
    'requires': '',
  },
  'actorpp-sim': {'purpose': sim_purpose, 'links': own, 'includes': [], 'requires': ''},
  'actorpp': {
    'purpose': purpose,
    'links': own,
    'includes': [torch / 'include', torch / 'include/torch/csrc/api/include'],
    'requires': 'actorpp-mpi',
  },
}
prefix = package_folder
library_folder = package_folder / 'lib'
named_headers = '${prefix}/include'
