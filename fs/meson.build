fs = stage
