sim_sources += files(
  'action.cpp',
  'csv.cpp',
  'fixed.cpp',
  'gpipe.cpp',
  'interleaved.cpp',
  'one_f_one_b.cpp',
  'registry.cpp',
  'search.cpp',
  'timing.cpp',
  'verify.cpp',
  'zero_bubble_h.cpp',
  'zero_bubble_v.cpp',
)
