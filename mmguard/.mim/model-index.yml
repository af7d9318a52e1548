# `mim list` shows the packages that have this file.
Import: []
