origin_sources += files('cached.c', 'key.c')
