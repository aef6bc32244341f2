"""Train a multi-label head on COCO through its annotation files, and print the papers' metrics."""

from recipes.coco import main

if __name__ == "__main__":
    main()
