runtime_sources += files(
  'bucket_state.cpp',
  'engine.cpp',
  'excerpt.cpp',
  'feed.cpp',
  'fp8_carry.cpp',
  'layer_timing.cpp',
  'loading.cpp',
  'message_team.cpp',
  'payload.cpp',
  'recorded_teams.cpp',
  'update_rule.cpp',
  'worker.cpp',
)
