"""The configurable trainer behind the benchmarks, and behind three of the examples.

`voc`, `coco` and `fine_grained` are its command lines. `frozen` trains heads on cached features.
"""
