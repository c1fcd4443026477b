origin = util
