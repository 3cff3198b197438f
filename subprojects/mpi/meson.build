project('mpi', 'cpp', meson_version: '>=1.3')

root = get_option('mpi')
if root == ''
  mpi_dep = dependency('mpich', include_type: 'system')
else
  # Every MPI's compiler wrapper shows its flags; not every MPI has a pkg-config file.
  compile_args = ['-DMPICH_SKIP_MPICXX', '-DOMPI_SKIP_MPICXX']
  link_args = []
  foreach flag : run_command(root / 'bin/mpicc', '-show', check: true).stdout().replace('"', '').split()
    if flag.startswith('-I')
      compile_args += '-isystem' + flag.substring(2)
    elif flag.startswith('-L')
      link_args += [flag, '-Wl,-rpath,' + flag.substring(2)]
    elif flag.startswith('-l')
      link_args += flag
    endif
  endforeach
  mpi_dep = declare_dependency(compile_args: compile_args, link_args: link_args)
endif
