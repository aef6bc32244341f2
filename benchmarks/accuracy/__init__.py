"""The accuracy of every method, trained by `benchmarks.trainer`."""
