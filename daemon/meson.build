daemon_sources = files(
  'account.c',
  'advice.c',
  'answers.c',
  'control.c',
  'device.c',
  'home.c',
  'inspect.c',
  'launch.c',
  'life.c',
  'mounts.c',
  'outcome.c',
  'place.c',
  'point.c',
  'server.c',
  'start.c',
  'state.c',
)

daemon = declare_dependency(
  link_with: static_library('daemon', daemon_sources, dependencies: fs),
  dependencies: fs)
