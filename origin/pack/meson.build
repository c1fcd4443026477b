origin_sources += files('unpack.c')
