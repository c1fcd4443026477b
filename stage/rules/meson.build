rules = util
