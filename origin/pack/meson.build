origin_sources += files('owner.c', 'unpack.c')
