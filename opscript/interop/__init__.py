"""All that touches a live torch. opscript never imports one: it works with the one that the program has imported."""
