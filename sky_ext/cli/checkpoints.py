import click

VERBS: tuple[click.Command, ...] = ()
