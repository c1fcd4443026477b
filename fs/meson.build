fs_sources = files('files.c', 'io_mode.c', 'locks.c', 'names.c', 'request.c', 'servers.c', 'session.c', 'walk.c')

fs = declare_dependency(
  link_with: static_library('fs', fs_sources, dependencies: [stage, fuse]),
  dependencies: [stage, fuse])
