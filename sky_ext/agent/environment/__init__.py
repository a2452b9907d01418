"""The environment of jobs and logins: variables, dotfiles, and programs that tasks assume."""
