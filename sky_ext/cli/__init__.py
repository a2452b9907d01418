"""The `sky-ext` command. It parses arguments, prompts and draws; the public API does the rest."""
