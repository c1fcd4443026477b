cache_sources += files('blocks.c', 'directory.c', 'lock.c', 'room.c')
