"""The configurable trainer behind three of the examples, and behind the benchmarks.

`voc`, `coco` and `fine_grained` are its command lines. `frozen` trains heads on cached features.
"""
