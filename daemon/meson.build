daemon_sources = files(
  'answers.c', 'deliver.c', 'handover.c', 'keeping.c', 'launch.c', 'mountpoint.c', 'node.c',
  'outage.c', 'rescue.c', 'run.c', 'server.c', 'standby.c', 'start.c')

subdir('host')
subdir('control')
subdir('mounts')
subdir('proxy')
subdir('state')

daemon = declare_dependency(
  link_with: static_library('daemon', daemon_sources, dependencies: fs),
  dependencies: fs)
