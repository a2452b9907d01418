"""`python -m sky_ext` is the `sky-ext` command."""

from sky_ext.cli.main import main

main()
