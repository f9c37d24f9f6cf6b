"""`python -m recplug`, which is how torchrun starts a rank."""

from recplug.app.cli import main

if __name__ == "__main__":
    main()
