"""Train a multi-label head on PASCAL VOC 2007, and print the papers' metrics."""

from recipes.voc import main

if __name__ == "__main__":
    main()
