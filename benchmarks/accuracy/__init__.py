"""The accuracy of every method, trained by `examples.recipes`."""
