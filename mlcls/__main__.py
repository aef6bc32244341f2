"""`python -m mlcls`, which is the command `mlcls`."""

from mlcls.command import main

if __name__ == "__main__":
    main()
