install_subdir('../../include/actorpp', install_dir: get_option('includedir'), install_tag: 'devel')

# The package files say ${prefix} and find it from their own place, so an installation can move.
prefix = get_option('prefix')
library_folder = prefix / get_option('libdir')
named_libraries = '${prefix}' / fs.relative_to(library_folder, prefix)
named_headers = '${prefix}' / fs.relative_to(prefix / get_option('includedir'), prefix)

# Our libraries are static, so a user links theirs too, but needs none of their headers.
private = {'fmt': fmt_dep, 'tomlplusplus': toml_dep}
if not get_option('sim_only')
  private += {'xxhash': xxhash_dep}
endif
linked = {}
foreach name, dep : private
  file = dep.get_variable(pkgconfig: 'libdir', default_value: '/') / 'lib' + name + '.so'
  linked += {name: fs.exists(file) ? file : '-l' + name}
endforeach

sim_links = [named_libraries / 'libactorpp-sim.a', linked['fmt'], linked['tomlplusplus'], '-pthread']
packages = {
  'actorpp-sim': {
    'purpose': sim_purpose,
    'links': sim_links,
    'includes': [],
    'requires': '',
  },
}
if not get_option('sim_only')
  links = [named_libraries / 'libactorpp.a', sim_links, linked['xxhash'], '-lcaf_core',
    libtorch.get_variable('library_files'), '-Wl,-rpath,' + torch_folder]
  # Meson shows a dependency's flags only by writing them into such a file.
  import('pkgconfig').generate(name: 'actorpp-mpi', description: 'The MPI that actorpp was built with',
    libraries: mpi.get_variable('mpi_dep'), install_dir: library_folder / 'pkgconfig')
  packages += {
    'actorpp': {
      'purpose': purpose,
      'links': links,
      'includes': torch_includes,
      'requires': 'actorpp-mpi',
    },
  }
endif

if not get_option('sim_only')
  foreach shell, file : {
    'bash': 'bash-completion/completions/actorpp',
    'zsh': 'zsh/site-functions/_actorpp',
    'fish': 'fish/vendor_completions.d/actorpp.fish',
  }
    custom_target(shell + '-completion', command: [program, 'completion', shell],
      output: fs.name(file), capture: true,
      install: true, install_dir: get_option('datadir') / fs.parent(file), install_tag: 'runtime')
  endforeach
endif
