"""`python -m jaxdomain`."""

from jaxdomain.cli import main

if __name__ == "__main__":
    main()
