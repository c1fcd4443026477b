cache_sources = []

cache = util
