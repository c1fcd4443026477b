daemon_sources = files('answers.c', 'launch.c', 'mountpoint.c', 'run.c', 'server.c', 'start.c')

subdir('host')
subdir('control')
subdir('mounts')
subdir('state')

daemon = declare_dependency(
  link_with: static_library('daemon', daemon_sources, dependencies: fs),
  dependencies: fs)
