origin_sources += files('kinds.c', 'null.c')
