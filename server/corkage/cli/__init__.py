"""The `corkage` command: flags, subcommands and signals."""
