# What other projects see: the public headers, and for `actorpp` those of LibTorch and MPI.
public_sim_dep = declare_dependency(link_with: sim_library, include_directories: public_includes)
meson.override_dependency('actorpp-sim', public_sim_dep)

if not get_option('sim_only')
  torch_includes = libtorch.get_variable('include_folders')
  compile_args = []
  foreach folder : torch_includes
    compile_args += '-isystem' + folder
  endforeach
  public_dep = declare_dependency(link_with: runtime_library, compile_args: compile_args,
    link_args: '-Wl,-rpath,' + torch_folder,
    dependencies: [public_sim_dep, mpi.get_variable('mpi_dep'), dependency('libtorch')])
  meson.override_dependency('actorpp', public_dep)
endif

if not standalone
  subdir_done()
endif

purpose = 'Pipeline-parallel training with LibTorch'
sim_purpose = 'Pipeline schedules and their simulator'
# Each installs its files, and says what the package files name and where they go.
subdir(is_wheel ? 'wheel' : 'prefix')

foreach name, package : packages
  compile_flags = ['-I' + named_headers]
  foreach folder : package['includes']
    compile_flags += '-isystem' + folder
  endforeach

  cmake_folder = library_folder / 'cmake' / name
  values = configuration_data({
    'NAME': name,
    'PURPOSE': package['purpose'],
    'REQUIRES': package['requires'],
    'VERSION': meson.project_version(),
    'PREFIX_FROM_PKGCONFIG': fs.relative_to(prefix, library_folder / 'pkgconfig'),
    'PREFIX_FROM_CMAKE': fs.relative_to(prefix, cmake_folder),
  })
  foreach key, words : {
    'COMPILE_FLAGS': compile_flags,
    'LINKS': package['links'],
    'INCLUDES': [named_headers, package['includes']],
  }
    list = ';'.join(words)
    values.set(key, list.replace(' ', '\\ ').replace(';', ' '))
    values.set('CMAKE_' + key, list.replace('${prefix}', '${_actorpp_prefix}'))
  endforeach

  configure_file(input: 'package.pc.in', output: name + '.pc', configuration: values,
    install_dir: library_folder / 'pkgconfig', install_tag: 'devel')
  foreach file : ['config.cmake', 'config-version.cmake']
    configure_file(input: 'package-@0@.in'.format(file), output: name + '-' + file,
      configuration: values, install_dir: cmake_folder, install_tag: 'devel')
  endforeach
endforeach
