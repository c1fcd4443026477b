origin_sources += files('attrs.c', 'change.c', 'dir.c', 'lookup.c', 'write.c')
