"""Train any multi-label head on your own photos and table of tags, and print its scores."""

from recipes.table import main

if __name__ == "__main__":
    main()
