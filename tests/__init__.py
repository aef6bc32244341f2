"""A regular package, or one named `tests` that a dependency installs would hide it."""
