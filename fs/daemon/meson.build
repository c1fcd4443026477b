daemon_sources = files(
  'advice.c',
  'control.c',
  'device.c',
  'mounts.c',
  'place.c',
)

daemon = declare_dependency(
  link_with: static_library('daemon', daemon_sources, dependencies: fs),
  dependencies: fs)
