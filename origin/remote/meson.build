curl = dependency('libcurl', version: '>= 7.71', required: get_option('remote'))
expat = dependency('expat', required: get_option('remote'))
crypto = dependency('libcrypto', version: '>= 1.1', required: get_option('remote'))
have_remote = curl.found() and expat.found() and crypto.found()
# Older ones cannot sign a request whose body they do not hold.
have_s3 = have_remote and curl.version().version_compare('>= 7.87')
config.set10('HAVE_REMOTE', have_remote)
config.set10('HAVE_S3', have_s3)

origin_sources += files('remote.c')
if have_remote
  origin_sources += files(
    'attempt.c',
    'client.c',
    'dav.c',
    'dav_look.c',
    'dav_turn.c',
    'dav_verbs.c',
    'download.c',
    'grid.c',
    'hash.c',
    'http.c',
    'libraries.c',
    'links.c',
    'listing.c',
    'login.c',
    'propfind.c',
    'redirect.c',
    'readahead.c',
    'reply.c',
    'server.c',
    'url.c',
    'web.c',
    'xml.c',
  )
  # Headers only: the libraries are loaded on first use.
  foreach library : [curl, expat, crypto]
    origin_deps += library.partial_dependency(compile_args: true, includes: true)
  endforeach
endif
if have_s3
  origin_sources += files(
    'aws_file.c',
    'bucket.c',
    'key_process.c',
    'keys.c',
    'parallel.c',
    'profile.c',
    's3.c',
    'subdirs.c',
    'upload.c',
  )
endif
