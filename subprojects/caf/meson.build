project('caf', 'cpp')

core = meson.get_compiler('cpp').find_library('caf_core', has_headers: 'caf/actor.hpp')
meson.override_dependency('caf', declare_dependency(dependencies: core))
