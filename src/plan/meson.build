sim_sources += files('explain/advice.cpp', 'explain/describe.cpp', 'explain/fit.cpp',
  'explain/outlook.cpp', 'explain/reasons.cpp',
  'rebalance/rebalancer.cpp', 'rebalance/resplit.cpp', 'resolve/axes.cpp', 'resolve/devices.cpp',
  'resolve/given_split.cpp', 'resolve/gpu_places.cpp', 'resolve/offload.cpp',
  'resolve/partition.cpp',
  'resolve/resolve.cpp', 'resolve/split.cpp', 'search/default_layout.cpp', 'search/pins.cpp',
  'search/planner.cpp', 'search/shape_fitter.cpp', 'search/sketch.cpp', 'search/variants.cpp')
