stage_sources += files(
  'call.c',
  'core.c',
  'task.c',
  'timer.c',
  'user.c',
)
