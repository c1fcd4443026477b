daemon_sources = files(
  'answers.c', 'launch.c', 'mountpoint.c', 'outage.c', 'run.c', 'server.c', 'start.c')

subdir('host')
subdir('control')
subdir('mounts')
subdir('proxy')
subdir('state')

daemon = declare_dependency(
  link_with: static_library('daemon', daemon_sources, dependencies: fs),
  dependencies: fs)
