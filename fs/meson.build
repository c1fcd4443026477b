fs = stage

subdir('daemon')
