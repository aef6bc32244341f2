"""Train interventional attention on any ImageFolder, with each part of the recipe behind a flag."""

from recipes.fine_grained import main

if __name__ == "__main__":
    main()
