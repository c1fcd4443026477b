origin_sources += files('pieces.c')
