"""Train any multi-label head on your own images and table of labels, and print its scores."""

from recipes.table import main

if __name__ == "__main__":
    main()
