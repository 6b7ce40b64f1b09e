"""`python -m likelier`."""

from likelier.cli import run

if __name__ == "__main__":
    run()
